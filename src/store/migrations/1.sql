-- Times are milliseconds since 1970, money is billionths of a dollar, and keys are hashes in hex.

-- `origin` is the request that made the cut, so of two replicas that cut the same request only one gets in.
CREATE TABLE cuts (
    origin TEXT NOT NULL,
    generation BIGINT NOT NULL,
    prefix TEXT NOT NULL,
    ceiling BIGINT NOT NULL,
    made BIGINT NOT NULL,
    used BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (origin, generation)
);
CREATE INDEX cuts_by_prefix ON cuts (prefix);

-- Where each recent request left its conversation.
CREATE TABLE tips (tip TEXT PRIMARY KEY, used BIGINT NOT NULL, body TEXT NOT NULL);

-- What upstreams have said and shown about their models.
CREATE TABLE facts (model TEXT PRIMARY KEY, used BIGINT NOT NULL, body TEXT NOT NULL);

-- The ledger: one row to a round-trip.
CREATE TABLE trips (id TEXT PRIMARY KEY, at BIGINT NOT NULL, conversation TEXT NOT NULL, body TEXT NOT NULL);
CREATE INDEX trips_by_conversation ON trips (conversation, at);
CREATE INDEX trips_by_time ON trips (at);

-- Sums of the ledger by the hour, or by the day once it is old, kept in step with it.
CREATE TABLE totals (
    dimension TEXT NOT NULL,
    period BIGINT NOT NULL,
    name TEXT NOT NULL,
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
    PRIMARY KEY (dimension, period, name)
);
CREATE INDEX totals_by_conversation ON totals (name) WHERE dimension = 'conversation';

-- Budgets: what each account has spent, and what is held for requests in flight.
CREATE TABLE accounts (account TEXT PRIMARY KEY, used BIGINT NOT NULL, spent BIGINT NOT NULL);
CREATE TABLE reservations (
    trip TEXT NOT NULL,
    account TEXT NOT NULL,
    amount BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    PRIMARY KEY (trip, account)
);
CREATE INDEX reservations_by_account ON reservations (account);
