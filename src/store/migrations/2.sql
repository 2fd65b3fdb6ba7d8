-- What providers store for clients: responses, files and the like. `object` is the hash of the upstream and the path.
CREATE TABLE objects (
    object TEXT PRIMARY KEY,
    client TEXT NOT NULL,
    expires BIGINT NOT NULL,
    is_unsettled BIGINT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX objects_unsettled ON objects (expires) WHERE is_unsettled = 1;
