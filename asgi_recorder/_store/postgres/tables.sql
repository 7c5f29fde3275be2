-- Format version 1. Times are Unix seconds. `text.py` says how a text column holds a NUL.

CREATE TABLE asgi_recorder.migrations (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- One row. Every change of the records locks it first.
CREATE TABLE store (
    epoch text NOT NULL,  -- names this history in the feed's event ids
    last_seq bigint NOT NULL DEFAULT 0,
    last_stored_at float8 NOT NULL DEFAULT 0,
    records bigint NOT NULL DEFAULT 0,
    bytes bigint NOT NULL DEFAULT 0,  -- of the records, the requests and the pieces
    evicted bigint NOT NULL DEFAULT 0,  -- records that left for a limit
    deletions bigint NOT NULL DEFAULT 0,  -- goes up with each DELETE request
    dropped bigint NOT NULL DEFAULT 0,  -- records that could not be written
    unread_from float8  -- calls that began before this have left `unread`, for the limit on their number
);
INSERT INTO store (epoch) VALUES (left(md5(gen_random_uuid()::text), 12));

-- Copies of the fields that filters and totals need.
CREATE TABLE records (
    seq bigint PRIMARY KEY,  -- in the order of the commits, and never used again
    stored_at float8 NOT NULL,  -- by the server's clock
    started_at float8 NOT NULL,
    duration_ms float8,
    ttft_ms float8,
    tokens_per_second float8,
    cost float8,
    sample_rate float8 NOT NULL,
    input_tokens bigint,
    output_tokens bigint,
    cached_tokens bigint,
    cache_write_tokens bigint,
    reasoning_tokens bigint,
    status_code integer,
    bytes integer NOT NULL,  -- what it counts towards the size limit, without its pieces
    unpriced boolean NOT NULL,  -- whether a total of costs leaves it out
    uncounted boolean NOT NULL,  -- whether a total of tokens does
    model text COLLATE "C" NOT NULL,
    state text COLLATE "C",
    notes jsonb,  -- by the name of each annotation, its JSON as a string. A long one is cut
    id text COLLATE "C" NOT NULL UNIQUE,
    api text COLLATE "C",
    direction text COLLATE "C",
    instance text COLLATE "C",
    upstream text COLLATE "C",
    route text COLLATE "C",
    run_id text COLLATE "C",
    cause_id text COLLATE "C",  -- of the inbound request during which an outbound call was made
    correlation_id text COLLATE "C",
    trace_id text COLLATE "C",
    -- While another process's record of the same call may yet come: a hash of the model and the input tokens, which is
    -- negative where the call was sent, and then the time of its end. Where it was served, the time is its start.
    twin_key bigint,
    twin_at float8
);
CREATE INDEX records_by_time ON records (started_at, seq);
CREATE INDEX records_by_model ON records (model, started_at);
CREATE INDEX records_by_run ON records (run_id, started_at) WHERE run_id IS NOT NULL;
CREATE INDEX records_by_cause ON records (cause_id, started_at) WHERE cause_id IS NOT NULL;
CREATE INDEX records_by_twin ON records (twin_key, twin_at) WHERE twin_key IS NOT NULL;
CREATE INDEX records_by_note ON records USING gin (notes jsonb_path_ops) WITH (fastupdate = off) WHERE notes IS NOT NULL;

CREATE TABLE contents (
    seq bigint PRIMARY KEY,
    request_bytes integer NOT NULL,
    response_bytes integer,
    has_escapes boolean NOT NULL,  -- whether a body has a NUL, or bytes that are not UTF-8
    fields text NOT NULL,  -- the record's JSON, less its annotations and bodies
    config text,
    preview text NOT NULL,
    annotations text NOT NULL,
    error text COLLATE "C",
    request text COLLATE "C",
    response text COLLATE "C",
    request_pieces bigint[],  -- of a long body, in place of its text
    response_pieces bigint[],
    media text,  -- JSON, with an entry for each marker: a `digest` in `piece_uses`, or why it is `missing`
    media_pieces bigint[]
);

-- Text that several bodies may share, and the contents of media.
CREATE TABLE pieces (
    id bigint PRIMARY KEY,
    data bytea NOT NULL
);
ALTER TABLE pieces ALTER data SET STORAGE MAIN;

-- Each turn of an agent changes many of these rows. The spare room lets it do so within their pages.
CREATE TABLE piece_uses (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest uuid NOT NULL UNIQUE,  -- the first half of the data's SHA-256
    uses bigint NOT NULL,
    bytes integer NOT NULL  -- what it counts towards the size limit
) WITH (fillfactor = 50);

-- Inbound requests that are the `cause_id` of a record, and are not records themselves.
CREATE TABLE requests (
    started_at float8 NOT NULL,
    bytes integer NOT NULL,
    id text COLLATE "C" PRIMARY KEY,
    state text COLLATE "C",
    correlation_id text COLLATE "C",
    notes jsonb,
    fields text NOT NULL,
    annotations text NOT NULL,
    error text
);
CREATE INDEX requests_by_time ON requests (started_at, id);
CREATE INDEX requests_by_correlation ON requests (correlation_id) WHERE correlation_id IS NOT NULL;
CREATE INDEX requests_by_note ON requests USING gin (notes jsonb_path_ops) WITH (fastupdate = off) WHERE notes IS NOT NULL;

-- Calls to a provider that are counted, and not recorded.
CREATE TABLE unread (
    started_at float8 NOT NULL,
    id text COLLATE "C" PRIMARY KEY,
    run_id text COLLATE "C",
    lines text NOT NULL  -- the JSON of its fields, and then that of its annotations
);
CREATE INDEX unread_by_time ON unread (started_at);
CREATE INDEX unread_by_run ON unread (run_id);

-- One row for each process that has written in the last week.
CREATE TABLE writers (
    name text COLLATE "C" PRIMARY KEY,
    seen_at float8 NOT NULL,
    batch bigint,  -- the hash of its last one, so that one which is sent twice counts once
    dropped bigint NOT NULL DEFAULT 0  -- its share of the count in `store`
);

-- Calls that have not ended. They are shown for as long as their writer is seen.
CREATE TABLE in_flight (
    id text COLLATE "C" PRIMARY KEY,
    writer text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    started_at float8 NOT NULL,
    parts text[]  -- NULL once it is deleted, so that its record is not stored either
);

-- What a delete tells the other workers not to write.
CREATE TABLE erasures (
    number bigint PRIMARY KEY,
    data bytea NOT NULL
);

-- How far each SQLite file has been copied.
CREATE TABLE copies (
    epoch text PRIMARY KEY,
    seq bigint NOT NULL,
    id text NOT NULL
);

-- The other tables of links, in `links.sql`, have a version of their own. Whoever changes them locks this one row.
CREATE TABLE link_state (version bigint, missing text);
INSERT INTO link_state DEFAULT VALUES;

-- Records whose links are still to be removed. So a change of the records never waits for the lock on the links.
CREATE TABLE link_gone (seq bigint PRIMARY KEY);

CREATE FUNCTION joined(ids bigint[]) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT convert_from(string_agg(data, '' ORDER BY place), 'UTF8')
    FROM unnest(ids) WITH ORDINALITY AS part (id, place) JOIN asgi_recorder.pieces USING (id)
$$;

-- Whole records.
CREATE VIEW exchanges AS
SELECT records.*, fields, annotations, config, preview, request_bytes, response_bytes, error,
    coalesce(request, joined(request_pieces)) AS request, coalesce(response, joined(response_pieces)) AS response
FROM records JOIN contents USING (seq);

