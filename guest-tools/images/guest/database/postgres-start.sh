#!/bin/sh
# Starts PostgreSQL with the given MiB of shared buffers, and waits until it answers.
set -eu
options="-c shared_buffers=${1:-256}MB -c listen_addresses= -c unix_socket_directories=/tmp"
options="$options -c fsync=off -c jit=off -c autovacuum=off -c max_parallel_workers_per_gather=0"
cd /var/lib/postgresql
setpriv --reuid postgres --regid postgres --clear-groups /usr/lib/postgresql/*/bin/pg_ctl \
    start --silent --timeout 300 --pgdata data --log server.log --options "$options" ||
    { cat server.log >&2 && exit 1; }
