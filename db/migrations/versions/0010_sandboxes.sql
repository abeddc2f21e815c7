-- One version of one path in a session's working folder.
CREATE TABLE sandbox_files (
    session_id text NOT NULL,
    path bytea NOT NULL,
    -- The places in history of the results that made it, and that replaced or removed it.
    start_position bigint NOT NULL,
    end_position bigint,
    end_time timestamptz,
    kind text NOT NULL CHECK (kind IN ('file', 'folder', 'link')),
    mode integer NOT NULL,
    modify_nanoseconds bigint NOT NULL,
    size_bytes bigint NOT NULL,
    sha256 text NOT NULL,
    target bytea NOT NULL,
    -- Empty where there are no bytes.
    artifact_id text NOT NULL,
    artifact_offset bigint NOT NULL,
    PRIMARY KEY (session_id, start_position, path)
);
CREATE UNIQUE INDEX current_files ON sandbox_files (session_id, path) WHERE end_position IS NULL;
CREATE INDEX files_to_prune ON sandbox_files (end_time) WHERE end_time IS NOT NULL;

-- S3 keeps the parts of an unfinished upload until it is told to drop them.
ALTER TABLE artifacts ADD COLUMN is_in_parts boolean NOT NULL DEFAULT false;

CREATE TABLE job_cancels (
    call_id text PRIMARY KEY,
    context json NOT NULL,
    job json NOT NULL,
    tries integer NOT NULL DEFAULT 0,
    due_time timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX job_cancels_due ON job_cancels (due_time);

CREATE TABLE schedules (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    cron text NOT NULL,
    time_zone text NOT NULL,
    -- One of these two is empty.
    session_id text NOT NULL,
    agent_name text NOT NULL,
    user_name text NOT NULL,
    -- The turn's text parts.
    input json NOT NULL,
    is_paused boolean NOT NULL,
    create_time timestamptz NOT NULL,
    -- No firing is owed up to the first of these times. The second is the cron line's next after it.
    handled_time timestamptz NOT NULL,
    next_time timestamptz NOT NULL,
    -- The last turn that it started, and its last firing as a turngate.v1.Firing.
    turn_id text NOT NULL,
    last_firing bytea NOT NULL,
    -- Raised by each change that Temporal must hear of. It has heard once `send_time` is null.
    version bigint NOT NULL,
    send_time timestamptz
);
CREATE INDEX schedules_of_account ON schedules (account_id, id);
CREATE INDEX schedules_of_session ON schedules (session_id);
CREATE INDEX schedules_to_send ON schedules (send_time) WHERE send_time IS NOT NULL;
