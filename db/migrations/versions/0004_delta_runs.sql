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

CREATE FUNCTION deltas_in(run delta_runs)
RETURNS TABLE (sequence bigint, "time" timestamptz, body bytea) LANGUAGE plpgsql STABLE ROWS 20 AS $$
DECLARE
    rest bytea := run.later;
    size integer;
BEGIN
    FOR number IN REVERSE run.later_count..1 LOOP
        size := 256 * get_byte(rest, 2) + get_byte(rest, 3);
        sequence := run.sequence + number;
        "time" := run.time + (256 * get_byte(rest, 0) + get_byte(rest, 1)) * interval '1 ms';
        -- Of a field that comes twice, protobuf keeps the last. So this adds the delta's tag again,
        -- and within it field 2, the text. Each has its length as a varint of two bytes.
        body := run.body || substr(run.body, 1, 1)
            || int2send((-32768 + (size + 3) % 128 * 256 + (size + 3) / 128)::smallint) || '\x12'::bytea
            || int2send((-32768 + size % 128 * 256 + size / 128)::smallint) || substr(rest, 5, size);
        rest := substr(rest, 5 + size);
        RETURN NEXT;
    END LOOP;
    RETURN QUERY SELECT run.sequence, run.time, run.body;
END $$;

CREATE VIEW events AS
    SELECT session_id, sequence, turn_id, generation, time, is_delta, body, ctid FROM single_events
    UNION ALL
    SELECT session_id, delta.sequence, turn_id, generation, delta.time, true, delta.body, NULL
    FROM delta_runs, deltas_in(delta_runs) AS delta;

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
