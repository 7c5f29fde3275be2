-- The tables of `links/schema.py`, which explains their columns. The functions here do the work of its triggers, for a
-- batch at a time. So they may mark more links as stale than those do, but never fewer.

DROP TABLE IF EXISTS links, link_digests, link_keys, link_reads CASCADE;
DROP FUNCTION IF EXISTS mark_readers, add_links, set_links, unlink;

CREATE TABLE links (
    seq bigint PRIMARY KEY, parent bigint, root bigint, started_us bigint, rank bigint,
    prompt bigint, attempt bigint, correlation bigint, asks bigint, past bigint,
    depth integer, tool_errors integer, tool_errors_if_retry integer,
    is_listed boolean, has_tools boolean, is_stale boolean, is_missed boolean,
    id text COLLATE "C", run text COLLATE "C", command text COLLATE "C", served_id text COLLATE "C",
    called_by text COLLATE "C", keys_read bigint[]
);
CREATE TABLE link_digests (seq bigint PRIMARY KEY, keys bigint[], digest bytea);
CREATE TABLE link_keys (hash bigint, seq bigint, PRIMARY KEY (hash, seq));
CREATE TABLE link_reads (hash bigint, seq bigint, PRIMARY KEY (hash, seq));

CREATE INDEX links_by_parent ON links (parent, started_us) WHERE parent IS NOT NULL;
CREATE INDEX links_without_parent ON links (started_us) WHERE parent IS NULL;
CREATE INDEX links_by_root ON links (root);
CREATE INDEX links_by_run ON links (run, started_us) WHERE run IS NOT NULL;
CREATE INDEX links_by_command ON links (command, run) WHERE command IS NOT NULL;
CREATE INDEX links_by_correlation ON links (correlation) WHERE correlation IS NOT NULL;
CREATE INDEX links_by_served_id ON links (served_id) WHERE served_id IS NOT NULL;
CREATE INDEX links_by_caller ON links (called_by) WHERE called_by IS NOT NULL;
CREATE INDEX links_by_id ON links (id) WHERE run IS NULL;
CREATE INDEX links_by_past ON links (past) WHERE past IS NOT NULL AND parent IS NULL AND NOT is_stale;
CREATE INDEX links_stale ON links (started_us) WHERE is_stale;

-- It runs while the records that come or go are not under their keys. A crowd stays a crowd, with them or without.
CREATE FUNCTION mark_readers(hashes bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE links SET is_stale = true WHERE NOT is_stale AND seq = ANY(ARRAY(
        SELECT seq FROM link_reads WHERE hash = ANY(ARRAY(
            SELECT key FROM unnest(hashes) AS key
            WHERE NOT EXISTS (SELECT FROM link_keys WHERE hash = key OFFSET {crowd})
        ))
    ));
END $$;

-- Those that it has already are passed over.
CREATE FUNCTION add_links(links_json json, digests_json json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    added link_digests[];
BEGIN
    INSERT INTO links SELECT * FROM json_populate_recordset(NULL::links, links_json) ON CONFLICT DO NOTHING;
    WITH written AS (
        INSERT INTO link_digests SELECT * FROM json_populate_recordset(NULL::link_digests, digests_json)
        ON CONFLICT DO NOTHING RETURNING link_digests AS one
    )
    SELECT array_agg(one) INTO added FROM written;
    PERFORM mark_readers(ARRAY(SELECT DISTINCT unnest(keys) FROM unnest(added)));
    INSERT INTO link_keys SELECT unnest(keys), seq FROM unnest(added);
END $$;

-- Of links that were just worked out, in their order. Each has seen those before it, so none of them becomes stale.
CREATE FUNCTION set_links(links_json json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    given links[] := ARRAY(SELECT json_populate_recordset(NULL::links, links_json));
BEGIN
    UPDATE links SET is_stale = true WHERE NOT is_stale AND seq = ANY(ARRAY(
        SELECT reader.seq FROM unnest(given) AS new JOIN links AS old USING (seq), LATERAL (
            SELECT seq FROM link_reads JOIN links USING (seq)
            WHERE hash IN (new.seq, old.parent, new.parent) AND started_us >= old.started_us OFFSET 0
        ) AS reader
        WHERE old.parent IS DISTINCT FROM new.parent
    ));
    DELETE FROM link_reads WHERE (hash, seq) IN (
        SELECT key, seq FROM unnest(given) AS new JOIN links AS old USING (seq), unnest(old.keys_read) AS key
        WHERE key <> ALL(new.keys_read)
    );
    INSERT INTO link_reads SELECT unnest(keys_read), seq FROM unnest(given) ON CONFLICT DO NOTHING;
    UPDATE links SET is_stale = false, parent = new.parent, depth = new.depth, is_missed = new.is_missed,
        tool_errors = new.tool_errors, tool_errors_if_retry = new.tool_errors_if_retry, keys_read = new.keys_read
    FROM unnest(given) AS new WHERE links.seq = new.seq;
END $$;

-- `changes.sql` calls this one, so every version of these tables has it.
CREATE FUNCTION unlink(seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    hashes bigint[] := ARRAY(SELECT DISTINCT unnest(keys) FROM link_digests WHERE seq = ANY(seqs));
BEGIN
    DELETE FROM link_keys WHERE (hash, seq) IN (SELECT unnest(keys), seq FROM link_digests WHERE seq = ANY(seqs));
    DELETE FROM link_reads WHERE (hash, seq) IN (SELECT unnest(keys_read), seq FROM links WHERE seq = ANY(seqs));
    DELETE FROM link_digests WHERE seq = ANY(seqs);
    DELETE FROM links WHERE seq = ANY(seqs);
    UPDATE links SET is_stale = true WHERE NOT is_stale AND seq = ANY(ARRAY(
        SELECT reader.seq FROM links AS child, LATERAL (
            SELECT seq FROM link_reads JOIN links USING (seq)
            WHERE hash = child.seq AND started_us >= child.started_us OFFSET 0
        ) AS reader
        WHERE child.parent = ANY(seqs)
    ));
    UPDATE links SET parent = NULL, is_stale = true WHERE parent = ANY(seqs);
    PERFORM mark_readers(hashes);
    UPDATE links SET is_stale = true WHERE NOT is_stale AND seq = ANY(ARRAY(
        SELECT seq FROM link_reads WHERE hash = ANY(seqs)
    ));
END $$;
