#!/bin/sh
# Reads the table into shared buffers, and prints its row count and a sum over its contents.
set -eu
# The psql on the path is a Perl wrapper, which is slow to start.
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
psql -h /tmp -U postgres -XqAt -P pager=off -v ON_ERROR_STOP=1 <<'SQL'
SELECT pg_prewarm('orders') \gset
SELECT 'postgres-scan: ' || count(*) || ' ' || sum(hashtext(note)) FROM orders;
SQL
