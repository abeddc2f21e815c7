-- A session's log is now in two tables, and `events` is a view of both.

-- One row for each event.
ALTER TABLE events RENAME TO single_events;
ALTER INDEX events_pkey RENAME TO single_events_pkey;

-- One row for consecutive deltas of one message. It grows in place while they stream.
CREATE TABLE delta_runs (
    session_id text NOT NULL REFERENCES sessions ON DELETE CASCADE,
    -- These five are of the first delta, as in `single_events`.
    sequence bigint NOT NULL,
    turn_id text NOT NULL,
    generation bigint NOT NULL,
    time timestamptz NOT NULL,
    body bytea NOT NULL,
    -- The others, newest first, because Postgres leaves the unchanged end of a row out of the WAL.
    -- Each is its milliseconds since `time` and its length, in two bytes each, and then its text.
    later_count smallint NOT NULL DEFAULT 0,
    later bytea NOT NULL DEFAULT '',
    PRIMARY KEY (session_id, sequence)
) WITH (fillfactor = 50);

-- The first delta of a run has the number zero.
CREATE FUNCTION delta_in(run delta_runs, number integer, OUT "time" timestamptz, OUT body bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    at integer := 0;
    size integer := -4;
BEGIN
    "time" := run.time;
    body := run.body;
    IF number = 0 THEN
        RETURN;
    END IF;
    FOR newer IN number..run.later_count LOOP
        at := at + 4 + size;
        size := 256 * get_byte(run.later, at + 2) + get_byte(run.later, at + 3);
    END LOOP;
    "time" := run.time + (256 * get_byte(run.later, at) + get_byte(run.later, at + 1)) * interval '1 ms';
    -- Of a field that comes twice, protobuf keeps the last. So this adds the delta's tag again,
    -- and within it field 2, the text. Each has its length as a varint of two bytes.
    body := body || substr(body, 1, 1)
        || int2send((-32768 + (size + 3) % 128 * 256 + (size + 3) / 128)::smallint) || '\x12'::bytea
        || int2send((-32768 + size % 128 * 256 + size / 128)::smallint) || substr(run.later, at + 5, size);
END $$;

-- A query on it reads all of a session's runs, but unpacks only the deltas that it wants.
CREATE VIEW events AS
    SELECT session_id, sequence, turn_id, generation, time, is_delta, body, ctid FROM single_events
    UNION ALL
    SELECT session_id, sequence + number, turn_id, generation, delta.time, true, delta.body, NULL
    FROM delta_runs, generate_series(0, later_count) AS number, delta_in(delta_runs, number) AS delta;

-- The release before also inserts into `events`, and deletes from it by `ctid`. A later migration
-- can drop that column, these triggers and `sessions.delta_count`.
CREATE FUNCTION write_single_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        DELETE FROM single_events WHERE (session_id, sequence) = (OLD.session_id, OLD.sequence);
        RETURN OLD;
    END IF;
    INSERT INTO single_events VALUES
        (NEW.session_id, NEW.sequence, NEW.turn_id, NEW.generation, NEW.time, NEW.is_delta, NEW.body);
    RETURN NEW;
END $$;
CREATE TRIGGER events_are_written_singly INSTEAD OF INSERT OR DELETE ON events
    FOR EACH ROW EXECUTE FUNCTION write_single_event();

-- It prunes a turn's deltas without reaching its runs.
CREATE FUNCTION prune_runs() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM delta_runs WHERE session_id = NEW.session_id AND turn_id = NEW.id
    AND sequence BETWEEN NEW.first_sequence AND NEW.end_sequence;
    RETURN NULL;
END $$;
CREATE TRIGGER runs_are_pruned_too AFTER UPDATE OF deltas_pruned ON turns
    FOR EACH ROW WHEN (NEW.deltas_pruned) EXECUTE FUNCTION prune_runs();
