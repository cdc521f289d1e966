#!/bin/sh
# Makes each application's data, once, while the disk is built.
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
mkdir -p /srv/redis /srv/files /srv/build

# A shop's orders as JSON, in the words of Perl's library, until Redis holds 512 MiB.
redis() { redis-cli -e -s /tmp/redis.sock "$@"; }
redis-server --daemonize yes --port 0 --unixsocket /tmp/redis.sock --dir /srv/redis --save '' \
    --rdbcompression no --rdbchecksum no
until redis ping 2>/dev/null; do sleep 0.1; done
find /usr/share/perl/ -name '*.pm' | sort | xargs cat | tr -cs 'A-Za-z' '\n' | grep '...' |
    sed -n '1,100000s/^/rpush words /p' | redis --pipe
redis eval '
local words = redis.call("lrange", "words", 0, -1)
redis.call("del", "words")
local function text(count)
    local picked = {}
    for i = 1, count do picked[i] = words[math.random(#words)] end
    return table.concat(picked, " ")
end
local states = {"new", "paid", "packed", "shipped", "returned"}
local id = 0
while tonumber(redis.call("info", "memory"):match("used_memory:(%d+)")) < 512 * 2 ^ 20 do
    for _ = 1, 2000 do
        local lines = {}
        for i = 1, math.random(2, 14) do
            lines[i] = {sku = math.random(50000), quantity = math.random(4), title = text(3),
                price_cents = math.random(200) * 100 - 1, currency = "EUR", gift_wrap = false}
        end
        redis.call("set", "order:" .. id, cjson.encode({id = id, note = text(6), lines = lines,
            customer = "user:" .. math.random(1e7), created_at = 1700000000 + id * 7,
            status = states[math.random(#states)]}))
        id = id + 1
    end
end' 0
redis shutdown save

cd /var/lib/postgresql || exit
as_postgres() { setpriv --reuid postgres --regid postgres --clear-groups "$@"; }
as_postgres pg_ctl start --silent --pgdata data --log server.log \
    --options '-c listen_addresses= -c unix_socket_directories=/tmp -c max_wal_size=64MB'
trap 'cd /var/lib/postgresql && as_postgres pg_ctl stop --silent --pgdata data' EXIT
pgbench -h /tmp -U postgres --initialize --quiet --scale 28 postgres
psql -h /tmp -U postgres -Xqc 'CREATE EXTENSION pg_prewarm'

cd /srv/files || exit
for file in $(seq 0 4095); do head -c 128K /dev/urandom >"$file"; done

cd /srv/build || exit
xz -dc /usr/src/binutils/binutils-*.tar.xz >binutils.tar
xz -dc /usr/src/gdb.tar.xz >gdb.tar
tar -xf binutils.tar --strip-components=1 --wildcards '*/libiberty' '*/include' '*/config*' \
    '*/install-sh'
cd libiberty && ./configure --quiet
