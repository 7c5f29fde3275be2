-- Every change of the records is one call of a function here, which locks the row of `store` until it commits.
--
-- So numbers are given out in the order of the commits, with no gaps, and a reader that has seen one number has seen
-- all below it. The server has the whole batch before it takes the lock, and needs nothing more from the worker. A
-- worker that is slow, stopped or cut off therefore holds up no other.

CREATE FUNCTION unix_now() RETURNS float8 LANGUAGE sql AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

-- The caller has the lock. It returns how many there were.
CREATE FUNCTION remove_records(seqs bigint[], is_eviction boolean) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    removed bigint;
    freed bigint;
    causes text[];
    unused bigint[];
BEGIN
    WITH gone AS (DELETE FROM records WHERE seq = ANY(seqs) RETURNING seq, cause_id, bytes),
    noted AS (INSERT INTO link_gone SELECT seq FROM gone)
    SELECT count(*), coalesce(sum(bytes), 0), array_agg(DISTINCT cause_id) INTO removed, freed, causes FROM gone;

    WITH gone AS (
        DELETE FROM contents WHERE seq = ANY(seqs) RETURNING request_pieces || response_pieces || media_pieces AS ids
    ), changed AS (
        UPDATE piece_uses SET uses = uses - lost.count
        FROM (SELECT piece, count(*) FROM gone, unnest(ids) AS piece GROUP BY piece) AS lost
        WHERE id = lost.piece RETURNING id, uses, bytes
    )
    SELECT array_agg(id), freed + coalesce(sum(bytes), 0) INTO unused, freed FROM changed WHERE uses = 0;
    DELETE FROM piece_uses WHERE id = ANY(unused);
    DELETE FROM pieces WHERE id = ANY(unused);

    WITH gone AS (
        DELETE FROM requests WHERE id = ANY(causes) AND NOT EXISTS (SELECT FROM records WHERE cause_id = requests.id)
        RETURNING bytes
    )
    UPDATE store SET records = records - removed, evicted = evicted + removed * is_eviction::int,
        bytes = bytes - freed - (SELECT coalesce(sum(bytes), 0) FROM gone);
    RETURN removed;
END $$;

-- The ids of the pieces that have these places among the digests of a batch.
CREATE FUNCTION piece_ids(places bigint[], digests uuid[]) RETURNS bigint[] LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN ARRAY(
        SELECT (SELECT id FROM piece_uses WHERE digest = digests[place])
        FROM unnest(places) WITH ORDINALITY AS part (place, number) ORDER BY number
    );
END $$;

-- It gives the store's `bytes` once the batch is written. Otherwise it changes nothing, and gives one of:
--   `version`       the tables are of a later release.
--   `lacks_pieces`  one that the writer left out, since the server had it, has gone since.
--   `twins`         records of other processes that may be of the same calls, unless those are the `known_twins`.
--                   The writer then comes again, with the `taken_twins` of its records at the `paired_places`.
CREATE FUNCTION add_batch(
    known_version integer, writer_name text, batch_hash bigint, all_dropped bigint, max_per_model bigint,
    records_json json, contents_json json, requests_json json,
    digests uuid[], sent_digests uuid[], sent_pieces bytea[], piece_overhead integer,
    known_twins bigint[], taken_twins bigint[], paired_places bigint[], clock_slack float8
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given_records records[] := ARRAY(SELECT json_populate_recordset(NULL::records, records_json));
    given_contents contents[] := ARRAY(SELECT json_populate_recordset(NULL::contents, contents_json));
    given_requests requests[] := ARRAY(SELECT json_populate_recordset(NULL::requests, requests_json));
    new_records records[] := '{}';
    new_contents contents[] := '{}';
    one records;
    content contents;
    state store;
    before writers;
    places bigint[];
    place bigint;
    twins bigint[];
    added bigint := 0;
BEGIN
    SELECT * INTO STRICT state FROM store FOR UPDATE;
    IF (SELECT max(version) FROM migrations) > known_version THEN
        RETURN json_build_object('version', (SELECT max(version) FROM migrations));
    END IF;
    SELECT * INTO before FROM writers WHERE name = writer_name;
    IF before.batch = batch_hash THEN
        RETURN json_build_object('bytes', state.bytes);
    END IF;

    -- Until a record has its number, `seq` is its place in the batch.
    places := ARRAY(
        SELECT seq FROM unnest(given_records) AS given
        WHERE NOT EXISTS (SELECT FROM records WHERE id = given.id)
            AND NOT EXISTS (SELECT FROM in_flight WHERE id = given.id AND parts IS NULL)
        ORDER BY seq
    );
    IF EXISTS (
        SELECT FROM (SELECT unnest(digests) EXCEPT SELECT unnest(sent_digests)) AS left_out (digest)
        WHERE NOT EXISTS (SELECT FROM piece_uses WHERE digest = left_out.digest)
    ) THEN
        RETURN json_build_object('lacks_pieces', true);
    END IF;
    twins := ARRAY(
        SELECT DISTINCT other.seq FROM unnest(given_records) AS given, LATERAL (
            SELECT seq FROM records
            WHERE twin_key = -given.twin_key AND twin_at >= given.started_at - clock_slack
                AND twin_at <= given.twin_at + CASE WHEN given.twin_key < 0 THEN clock_slack ELSE 3600 END
                AND started_at <= given.twin_at + clock_slack AND instance IS DISTINCT FROM given.instance
            ORDER BY twin_at LIMIT 64
        ) AS other
        WHERE known_twins IS NOT NULL AND given.twin_key IS NOT NULL AND given.seq = ANY(places)
    );
    -- Those that have counted a reply which one of these has fetched again.
    IF known_twins IS NOT NULL AND strpos(records_json::text, '"reply_id":') > 0 THEN
        twins := twins || ARRAY(
            WITH sought AS (
                SELECT * FROM json_to_recordset(records_json) AS given (reply_id text, reply_input bigint, newest int)
                WHERE reply_id IS NOT NULL
            ), alike AS MATERIALIZED (
                SELECT seq FROM records WHERE seq > state.last_seq - (SELECT max(newest) FROM sought)
                    AND input_tokens IN (SELECT reply_input FROM sought)
            )
            SELECT min(seq) FROM alike, LATERAL (
                SELECT substring(fields FROM '"reply_id":"([^"]*)"') FROM contents WHERE contents.seq = alike.seq
            ) AS own (reply_id)
            WHERE reply_id IN (SELECT reply_id FROM sought) GROUP BY reply_id
        );
    END IF;
    IF NOT twins <@ known_twins OR EXISTS (SELECT FROM records WHERE seq = ANY(taken_twins) AND twin_key IS NULL) THEN
        RETURN json_build_object('twins', ARRAY(
            SELECT json_build_array(seq, fields, request_bytes, response_bytes) FROM contents WHERE seq = ANY(twins)
        ));
    END IF;
    UPDATE records SET twin_key = NULL, twin_at = NULL WHERE seq = ANY(taken_twins);

    WITH used AS (
        SELECT digests[piece] AS digest, count(*)
        FROM unnest(given_contents) AS given, unnest(request_pieces || response_pieces || media_pieces) AS piece
        WHERE given.seq = ANY(places) GROUP BY piece
    ), known AS (
        UPDATE piece_uses SET uses = uses + used.count FROM used WHERE piece_uses.digest = used.digest
    ), fresh AS (
        SELECT digest, count, sent_pieces[array_position(sent_digests, digest)] AS data FROM used
        WHERE NOT EXISTS (SELECT FROM piece_uses WHERE digest = used.digest)
    ), numbered AS (
        INSERT INTO piece_uses (digest, uses, bytes) SELECT digest, count, length(data) + piece_overhead FROM fresh
        RETURNING id, digest, bytes
    ), written AS (
        INSERT INTO pieces SELECT id, sent_pieces[array_position(sent_digests, digest)] FROM numbered
    )
    SELECT coalesce(sum(bytes), 0) INTO added FROM numbered;

    -- It never goes back with the clock, so that records expire in the order of their numbers.
    state.last_stored_at := greatest(state.last_stored_at, unix_now());
    FOREACH place IN ARRAY places LOOP
        state.last_seq := state.last_seq + 1;
        one := given_records[place];
        IF place = ANY(paired_places) THEN
            one.twin_key := NULL;
            one.twin_at := NULL;
        END IF;
        one.seq := state.last_seq;
        one.stored_at := state.last_stored_at;
        new_records := array_append(new_records, one);
        added := added + one.bytes;
        content := given_contents[place];
        content.seq := state.last_seq;
        content.request_pieces := piece_ids(content.request_pieces, digests);
        content.response_pieces := piece_ids(content.response_pieces, digests);
        content.media_pieces := piece_ids(content.media_pieces, digests);
        new_contents := array_append(new_contents, content);
    END LOOP;
    INSERT INTO records SELECT * FROM unnest(new_records);
    INSERT INTO contents SELECT * FROM unnest(new_contents);
    DELETE FROM in_flight WHERE writer = writer_name AND id IN (SELECT id FROM unnest(given_records));

    WITH replaced AS (DELETE FROM requests WHERE id IN (SELECT id FROM unnest(given_requests)) RETURNING bytes)
    SELECT added - coalesce(sum(bytes), 0) INTO added FROM replaced;
    WITH written AS (
        INSERT INTO requests SELECT * FROM unnest(given_requests) AS given
        WHERE EXISTS (SELECT FROM records WHERE cause_id = given.id) RETURNING bytes
    )
    SELECT added + coalesce(sum(bytes), 0) INTO added FROM written;

    IF before.name IS NULL THEN
        DELETE FROM writers WHERE seen_at < state.last_stored_at - 7 * 86400 AND dropped = 0;
    END IF;
    INSERT INTO writers VALUES (writer_name, unix_now(), batch_hash, all_dropped)
    ON CONFLICT (name) DO UPDATE SET seen_at = excluded.seen_at, batch = batch_hash, dropped = all_dropped;
    UPDATE store SET last_seq = state.last_seq, last_stored_at = state.last_stored_at, bytes = bytes + added,
        records = records + cardinality(places), dropped = dropped + all_dropped - coalesce(before.dropped, 0);

    IF max_per_model IS NOT NULL THEN
        PERFORM remove_records(ARRAY(
            SELECT surplus.seq FROM (SELECT DISTINCT model FROM unnest(new_records)) AS written, LATERAL (
                SELECT seq FROM records WHERE model = written.model ORDER BY started_at DESC, seq DESC
                OFFSET max_per_model LIMIT cardinality(places) + 500
            ) AS surplus
        ), true);
    END IF;
    RETURN json_build_object('bytes', (SELECT bytes FROM store));
END $$;

-- Removes at most `most` of the records that are too old, or over the size limit. False if there were none.
CREATE FUNCTION trim_records(max_bytes bigint, max_age float8, most integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    cutoff float8 := unix_now() - max_age;
    removed bigint := 0;
    seqs bigint[];
BEGIN
    IF EXISTS (SELECT FROM unread WHERE started_at <= cutoff) THEN
        PERFORM FROM store FOR UPDATE;
        DELETE FROM unread WHERE started_at <= cutoff;
    END IF;
    IF (SELECT bytes FROM store) <= max_bytes
        AND ((SELECT stored_at FROM records ORDER BY seq LIMIT 1) <= cutoff) IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM FROM store FOR UPDATE;
    WHILE removed < most LOOP
        -- What a record frees is not known beforehand, so each is taken to free all of its pieces.
        seqs := ARRAY(
            SELECT seq FROM (
                SELECT seq, stored_at, sum(size) OVER (ORDER BY seq) - size AS freed_before FROM (
                    SELECT seq, stored_at, bytes + coalesce((
                        SELECT coalesce(cardinality(request_pieces || response_pieces), 0) * 8192
                            + coalesce((SELECT sum(bytes) FROM piece_uses WHERE id = ANY(media_pieces)), 0)
                        FROM contents WHERE seq = records.seq
                    ), 0) + coalesce((SELECT bytes FROM requests WHERE id = cause_id), 0) AS size
                    FROM records ORDER BY seq LIMIT CASE WHEN removed = 0 THEN most ELSE least(most - removed, 32) END
                ) AS oldest
            ) AS summed
            WHERE stored_at <= cutoff OR freed_before < (SELECT bytes FROM store) - max_bytes
        );
        EXIT WHEN cardinality(seqs) = 0;
        removed := removed + remove_records(seqs, true);
    END LOOP;
    RETURN removed > 0;
END $$;

-- A writer's calls in flight are shown, and kept, for this long after it was last seen.
CREATE VIEW live_writers AS SELECT name FROM writers WHERE seen_at > date_part('epoch', now()) - 5;

CREATE FUNCTION delete_records(ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE store SET deletions = deletions + 1;
    PERFORM remove_records(ARRAY(SELECT seq FROM records WHERE id = ANY(ids)), false);
    UPDATE in_flight SET parts = NULL WHERE id = ANY(ids);
    DELETE FROM in_flight WHERE parts IS NOT NULL AND writer NOT IN (SELECT name FROM live_writers);
END $$;

-- Of a writer's calls in flight it keeps those in `kept_ids`, and writes the given ones. It gives all that are left,
-- each with whether it has been deleted.
CREATE FUNCTION show_in_flight(writer_name text, kept_ids text[], calls_json json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given_calls in_flight[] := ARRAY(SELECT json_populate_recordset(NULL::in_flight, calls_json));
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    PERFORM FROM store FOR UPDATE;
    INSERT INTO writers (name, seen_at) VALUES (writer_name, unix_now())
    ON CONFLICT (name) DO UPDATE SET seen_at = excluded.seen_at;
    DELETE FROM in_flight WHERE CASE
        WHEN writer = writer_name THEN id <> ALL(kept_ids)
        WHEN parts IS NULL THEN started_at < unix_now() - 86400
        ELSE writer NOT IN (SELECT name FROM live_writers)
    END;
    INSERT INTO in_flight SELECT * FROM unnest(given_calls) AS given
    WHERE NOT EXISTS (SELECT FROM records WHERE id = given.id)
    ON CONFLICT (id) DO UPDATE SET version = excluded.version, parts = excluded.parts WHERE in_flight.parts IS NOT NULL;
    RETURN (SELECT json_agg(json_build_array(id, parts IS NULL)) FROM in_flight WHERE writer = writer_name);
END $$;

-- It keeps the newest `most`.
CREATE FUNCTION add_unread(calls_json json, most integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    last_gone float8;
BEGIN
    PERFORM FROM store FOR UPDATE;
    INSERT INTO unread SELECT * FROM json_populate_recordset(NULL::unread, calls_json) ON CONFLICT DO NOTHING;
    SELECT started_at INTO last_gone FROM unread ORDER BY started_at DESC OFFSET most LIMIT 1;
    IF FOUND THEN
        DELETE FROM unread WHERE started_at <= last_gone;
        UPDATE store SET unread_from = greatest(unread_from, last_gone);
    END IF;
END $$;

CREATE FUNCTION add_erasure(given bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM store FOR UPDATE;
    INSERT INTO erasures SELECT greatest((unix_now() * 1e6)::bigint, max(number) + 1), given FROM erasures;
END $$;

-- Removes the links of some records that have gone, and says whether there were any. Without `may_wait` it leaves them
-- to a worker that is linking.
CREATE FUNCTION unlink_gone(may_wait boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[];
BEGIN
    IF NOT EXISTS (SELECT FROM link_gone) THEN
        RETURN false;
    ELSIF may_wait THEN
        PERFORM FROM link_state FOR UPDATE;
    ELSIF NOT EXISTS (SELECT FROM link_state FOR UPDATE SKIP LOCKED) THEN
        RETURN false;
    END IF;
    seqs := ARRAY(SELECT seq FROM link_gone ORDER BY seq DESC LIMIT 1000);
    DELETE FROM link_gone WHERE seq = ANY(seqs);
    PERFORM unlink(seqs);
    RETURN true;
END $$;

-- A session keeps a function's plans. One that was made while a table was small must still suit it when it is large.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY
        '{add_batch, trim_records, delete_records, show_in_flight, add_unread, add_erasure, unlink_gone}'::text[]
    LOOP
        EXECUTE 'ALTER FUNCTION ' || name || $settings$ SET search_path = asgi_recorder SET lock_timeout = '10s'
            SET jit = off SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
            SET plan_cache_mode = force_generic_plan $settings$;
    END LOOP;
END $$;
