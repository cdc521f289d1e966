#!/bin/sh
# A table of order lines with two indexes, in shared buffers and in the page cache.
postgres-start 160
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
psql -h /tmp -U postgres -Xq -v ON_ERROR_STOP=1 <<'SQL'
CREATE TABLE words (word text);
\copy words FROM /tmp/words
CREATE UNLOGGED TABLE lines (
    id bigint PRIMARY KEY, order_id bigint, sku integer, quantity integer, price numeric(8, 2),
    created timestamptz, shipped date, status text, carrier text, title text);
DO $$
DECLARE w text[] := (SELECT array_agg(word) FROM (SELECT word FROM words LIMIT 200) AS first);
BEGIN
    INSERT INTO lines
    SELECT id, id / 4, random() * 50000, 1 + random() * 3, (random() * 200)::integer + 0.99,
        to_timestamp(1700000000 + id * 7), date '2024-01-01' + (id / 12000 + random() * 5)::integer,
        (ARRAY['new', 'paid', 'packed', 'shipped', 'returned'])[1 + random() * 4],
        (ARRAY['post', 'courier', 'collection'])[1 + random() * 2],
        concat_ws(' ', w[1 + random() * 199], w[1 + random() * 199], w[1 + random() * 199])
    FROM generate_series(1, 900000) AS id;
END $$;
CREATE INDEX ON lines (order_id);
CREATE EXTENSION pg_prewarm;
SELECT pg_prewarm('lines') \gset
CHECKPOINT;
SQL
