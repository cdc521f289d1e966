#!/bin/sh
# Adds JSON documents of about 1 KiB until Redis holds the given number of MiB.
set -eu
redis-cli -e --raw eval '
local target = tonumber(ARGV[1]) * 1048576
local key = redis.call("dbsize")
local line = [[{"order":"%s","item":%d,"status":"shipped","region":"eu-west","carrier":"post"},]]
while tonumber(redis.call("info", "memory"):match("used_memory:(%d+)")) < target do
    for _ = 1, 1000 do
        key = key + 1
        redis.call("set", "order:" .. key, line:format(redis.sha1hex(key), key):rep(8))
    end
end
return "redis-load: " .. key .. " keys"
' 0 "${1:?usage: redis-load MIB}"
