-- Sums of the ledger for each stretch of time and each combination of names, kept in step with it. `cell` is made
-- from the grain, the period and the names; `latest` is the time of its last round-trip. See `spend/cells.rs`.
CREATE TABLE sums (
    cell TEXT PRIMARY KEY,
    grain TEXT NOT NULL,
    period BIGINT NOT NULL,
    latest BIGINT NOT NULL,
    model TEXT NOT NULL,
    client TEXT NOT NULL,
    harness TEXT NOT NULL,
    project TEXT NOT NULL,
    strategy TEXT NOT NULL,
    tag TEXT NOT NULL,
    upstream TEXT NOT NULL,
    miss TEXT NOT NULL,
    conversation TEXT NOT NULL,
    session TEXT NOT NULL,
    tool TEXT NOT NULL,
    round_trips BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    unpriced BIGINT NOT NULL,
    estimated BIGINT NOT NULL,
    cuts BIGINT NOT NULL,
    summaries BIGINT NOT NULL,
    input BIGINT NOT NULL,
    cache_read BIGINT NOT NULL,
    cache_write BIGINT NOT NULL,
    output BIGINT NOT NULL,
    received BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    saved BIGINT NOT NULL,
    beyond_window BIGINT NOT NULL,
    beyond_window_cost BIGINT NOT NULL,
    miss_cost BIGINT NOT NULL,
    calls BIGINT NOT NULL,
    could_save BIGINT NOT NULL,
    pings BIGINT NOT NULL,
    fallbacks BIGINT NOT NULL
);
CREATE INDEX sums_by_time ON sums (grain, period);
CREATE INDEX sums_by_conversation ON sums (grain, conversation, period);

-- The round-trips so far are counted in `totals`. They move to `sums` in batches, and `backfill` holds the last one
-- that has moved until all have. See `spend/old_totals.rs`.
ALTER TABLE totals ADD COLUMN fallbacks BIGINT NOT NULL DEFAULT 0;
ALTER TABLE trips ADD COLUMN is_in_sums BIGINT NOT NULL DEFAULT 0;
CREATE TABLE backfill (at BIGINT NOT NULL, id TEXT NOT NULL);
INSERT INTO backfill SELECT -1, '' FROM trips LIMIT 1;

-- The time zone by whose days and months `accounts` is kept.
CREATE TABLE account_zone (name TEXT NOT NULL);
INSERT INTO account_zone VALUES ('UTC');
