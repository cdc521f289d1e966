#!/bin/sh
# What the benchmark types in a guest. Each application has `start_NAME`, which fills its memory,
# and `work_NAME SECONDS SEED`, which prints a line for each operation or pipeline: when it ended
# and how long it took, in microseconds, and how many operations it was.
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH

# Large reads only shorten the start.
start() {
    echo 2048 >/sys/block/vda/queue/read_ahead_kb
    "start_$1" && echo 128 >/sys/block/vda/queue/read_ahead_kb
}

start_redis() {
    redis-server --dir /srv/redis --rdbchecksum no --save '' --bind 127.0.0.1 >/tmp/redis.log &
    # The dump is read once, so it is kept from counting as footprint.
    until [ "$(redis-cli ping 2>/dev/null)" = PONG ]; do
        sleep 3
        dd if=/srv/redis/dump.rdb iflag=nocache count=0 status=none
    done
    keys=$(redis-cli --raw dbsize)
}

work_redis() { bellows-workload client redis "$keys" "$@"; }

# Shared buffers take a quarter of the guest's memory, as PostgreSQL's manual advises, up to 128 MiB.
start_postgres() {
    postgres-start "$(awk '/MemTotal/ { print ($2 > 524288 ? 128 : int($2 / 4096)) }' /proc/meminfo)"
    find /var/lib/postgresql/data/base -size +1M -exec cat {} + >/dev/null
    psql -h /tmp -U postgres -Xqo /dev/null -c "SELECT pg_prewarm('pgbench_accounts_pkey'),
        pg_prewarm('pgbench_accounts', last_block => 8191)"
}

work_postgres() {
    pgbench -h /tmp -U postgres --no-vacuum --protocol prepared --client 4 --time "$1" \
        --random-seed "$2" --log --log-prefix /tmp/pgbench postgres >/dev/null &&
        awk '{ printf "%s%06d %s 1\n", $5, $6, $3 }' /tmp/pgbench.* && rm /tmp/pgbench.*
}

# A build machine holds the archives that it has fetched in its page cache.
start_build() {
    cat /srv/build/*.tar >/dev/null
    cat >/tmp/timed <<'END'
#!/bin/bash
start=${EPOCHREALTIME/./}
"$@" && end=${EPOCHREALTIME/./} && echo "$end $((end - start)) 1"
END
}

work_build() {
    end=$(($(date +%s) + $1 + 1))
    while [ "$(date +%s)" -lt "$end" ]; do
        rm -f /srv/build/libiberty/*.o
        make -C /srv/build/libiberty --silent --jobs 4 CC='bash /tmp/timed gcc' CFLAGS=-O2 \
            lbasename.o xexit.o xmemdup.o xstrdup.o ||
            return
    done
}

start_files() {
    cat >/tmp/nginx.conf <<'END'
events {}
http {
    access_log off;
    sendfile on;
    keepalive_requests 1000000000;
    server { listen 127.0.0.1:80; root /srv/files; }
}
END
    nginx -c /tmp/nginx.conf
    cat /srv/files/* >/dev/null
}

work_files() { bellows-workload client http 4096 "$@"; }

major_faults() {
    sleep "$1" && sed -n 's/^pgmajfault //p' /proc/vmstat
}

# work NAME WARM_UP SECONDS SEED: works without a break through a warm-up and SECONDS more. Then
# prints the major faults in those.
work() {
    from=$(($(date +%s%6N) + $2 * 1000000))
    { major_faults "$2" && major_faults "$3"; } >/tmp/faults &
    "work_$1" $(($2 + $3)) "$4" >/tmp/times && wait $! &&
        awk '{ difference = $1 - difference } END { print difference }' /tmp/faults
}

# summary START SECONDS: prints the operations in that part of the last work, and their p99. One
# that lies partly outside it counts in part.
summary() {
    sort -nk 2 /tmp/times | awk -v a=$((from + $1 * 1000000)) -v b=$((from + ($1 + $2) * 1000000)) '
        { inside = ($1 < b ? $1 : b) - ($1 - $2 > a ? $1 - $2 : a) }
        inside > 0 { count += $3 * inside / $2; times[++lines] = $2 }
        END { printf "%f %d\n", count, times[int((lines * 99 + 99) / 100)] }'
}
