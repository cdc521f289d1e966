#!/bin/sh
# Prints a digest of every key and value in Redis.
set -eu
digest=$(redis-cli -e debug digest)
echo "redis-digest: $digest"
