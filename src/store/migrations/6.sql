-- The team that a round-trip's client was in when it was made.
ALTER TABLE sums ADD COLUMN team TEXT NOT NULL DEFAULT '';

-- The clients that `pleat keys` has made keys for. `team` is empty for none. With `needs_table`, the client's rules were
-- in the settings alone, so its keys open nothing once its table there is gone.
CREATE TABLE clients (client TEXT PRIMARY KEY, team TEXT NOT NULL, needs_table BIGINT NOT NULL);

-- Their keys, each by its hash. `expires`, `revoked` and `used` are times, or NULL.
CREATE TABLE client_keys (
    hash TEXT PRIMARY KEY,
    client TEXT NOT NULL,
    made BIGINT NOT NULL,
    expires BIGINT,
    revoked BIGINT,
    used BIGINT
);

-- What a client or a team may spend beyond its limits, until the end of a day.
CREATE TABLE grants (
    is_team BIGINT NOT NULL,
    name TEXT NOT NULL,
    expires BIGINT NOT NULL,
    amount BIGINT NOT NULL,
    PRIMARY KEY (is_team, name)
);

-- A random number that changes with the three tables above, so that a replica reads them only then.
CREATE TABLE keys_version (version BIGINT NOT NULL);
INSERT INTO keys_version VALUES (0);

-- The warnings that a replica has taken on to post. See `spend/warnings.rs`.
CREATE TABLE warnings (account TEXT NOT NULL, event TEXT NOT NULL, at BIGINT NOT NULL, PRIMARY KEY (account, event));
