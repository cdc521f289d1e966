#!/bin/sh
# Starts Redis with persistence off, and waits until it answers.
set -eu
redis-server --daemonize yes --bind 127.0.0.1 --save '' --enable-debug-command local \
    --logfile /var/log/redis.log
for _ in $(seq 300); do
    [ "$(redis-cli ping 2>/dev/null)" = PONG ] && exit 0
    sleep 0.2
done
cat /var/log/redis.log >&2
exit 1
