#!/bin/sh
# Fills a table of about the given number of MiB with rows of 2 KiB, just too small for
# PostgreSQL to compress them itself.
set -eu
# The psql on the path is a Perl wrapper, which is slow to start.
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
psql -h /tmp -U postgres -Xq -v ON_ERROR_STOP=1 \
    -v mib="${1:?usage: postgres-load MIB}" <<'SQL'
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS pg_prewarm;
DROP TABLE IF EXISTS orders;
CREATE UNLOGGED TABLE orders (id integer, note text);
INSERT INTO orders
SELECT id, repeat(to_hex(hashint4extended(id, 0)) ||
    ' status=shipped;region=eu-west;carrier=post;priority=normal;payment=card;currency=EUR;wrapping=none;ok;', 16)
FROM generate_series(1, :'mib'::integer * 512) AS id;
SQL
exec postgres-scan
