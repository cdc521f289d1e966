#!/bin/sh
# A web shop's cache: sessions as hashes, orders as JSON, and a ranking as a sorted set.
redis-start
sed 's/^/rpush words /' /tmp/words | redis-cli --pipe
redis-cli -e eval '
local words = redis.call("lrange", "words", 0, -1)
local function text(count)
    local picked = {}
    for i = 1, count do picked[i] = words[math.random(#words)] end
    return table.concat(picked, " ")
end
local states = {"new", "paid", "packed", "shipped", "returned"}
local id = 0
while tonumber(redis.call("info", "memory"):match("used_memory:(%d+)")) < 300 * 2 ^ 20 do
    for _ = 1, 2000 do
        id = id + 1
        local user, time = "user:" .. math.random(1e7), 1700000000 + id * 7
        redis.call("hset", "session:" .. redis.sha1hex(id):sub(1, 16), "user", user, "seen", time,
            "agent", "Mozilla/5.0 (X11; Linux x86_64; rv:" .. math.random(100, 130) .. ".0)")
        local lines = {}
        for i = 1, math.random(2, 10) do
            lines[i] = {sku = math.random(50000), quantity = math.random(4), title = text(3),
                price_cents = math.random(200) * 100 - 1, currency = "EUR", gift_wrap = false}
        end
        redis.call("set", "order:" .. id, cjson.encode({id = id, customer = user, created_at = time,
            status = states[math.random(#states)], note = text(6), lines = lines}))
        redis.call("zadd", "ranking", math.random(1e6), user)
    end
end' 0
