-- Triggers fill the three tables by which sessions are found. So they are complete even for what
-- the release before writes while it is being replaced.

-- More columns of a root session. The release before prepares `SELECT *` on `sessions` itself.
CREATE TABLE session_details (
    session_id text PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    account_id text NOT NULL,
    update_time timestamptz NOT NULL DEFAULT now(),
    user_name text NOT NULL DEFAULT '',
    -- A stored agent, which takes the place of `sessions.agent`. Version zero follows the latest.
    agent_name text NOT NULL DEFAULT '',
    agent_version integer NOT NULL DEFAULT 0,
    forked_from_id text NOT NULL DEFAULT ''
);

CREATE TABLE session_labels (
    session_id text NOT NULL REFERENCES sessions ON DELETE CASCADE,
    key text NOT NULL,
    account_id text NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (session_id, key)
);

-- Who owns a root session, or has spoken in it.
CREATE TABLE session_users (
    session_id text NOT NULL REFERENCES sessions ON DELETE CASCADE,
    user_name text NOT NULL,
    account_id text NOT NULL,
    PRIMARY KEY (session_id, user_name)
);

-- The user of a stored message, or null. The operator ->> would fail on a NUL anywhere in it.
CREATE FUNCTION speaker_of(item json) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN right(item::text, 15) = ',"kind":"user"}' THEN
        substring(right(item::text, 2000) FROM ',"user":("(?:[^"\\]|\\.)+"),"kind":"user"}$')::json #>> '{}'
    END
$$;

CREATE FUNCTION index_session() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        INSERT INTO session_details (session_id, account_id) VALUES (NEW.id, NEW.account_id)
        ON CONFLICT DO NOTHING;
    ELSE
        UPDATE session_details SET update_time = clock_timestamp() WHERE session_id = NEW.id;
    END IF;
    IF NEW.labels::text <> coalesce(OLD.labels::text, '{}') THEN
        DELETE FROM session_labels WHERE session_id = NEW.id;
        INSERT INTO session_labels SELECT NEW.id, key, NEW.account_id, value FROM json_each_text(NEW.labels);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER new_sessions_are_indexed AFTER INSERT ON sessions
    FOR EACH ROW WHEN (NEW.parent_id IS NULL) EXECUTE FUNCTION index_session();
CREATE TRIGGER changed_sessions_are_indexed
    AFTER UPDATE OF active_turn_id, agent, title, labels, muted_notes ON sessions FOR EACH ROW
    WHEN (NEW.parent_id IS NULL
        AND (NEW.active_turn_id, NEW.agent, NEW.title, NEW.labels::text, NEW.muted_notes)
        IS DISTINCT FROM (OLD.active_turn_id, OLD.agent, OLD.title, OLD.labels::text, OLD.muted_notes))
    EXECUTE FUNCTION index_session();

CREATE FUNCTION index_speaker() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO session_users SELECT root_id, speaker, account_id
    FROM sessions, speaker_of(NEW.item) AS speaker WHERE id = NEW.session_id AND speaker IS NOT NULL
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER speakers_are_indexed AFTER INSERT ON inputs
    FOR EACH ROW EXECUTE FUNCTION index_speaker();

-- `time` is null in older rows, which take their turn's.
-- A turn's first item has the session's `context` as it was before, for a fork to begin with.
ALTER TABLE history ADD COLUMN time timestamptz, ADD COLUMN context json;
ALTER TABLE history ALTER COLUMN time SET DEFAULT now();

INSERT INTO session_details (session_id, account_id, update_time)
    SELECT id, account_id, coalesce(idle_since, now()) FROM sessions WHERE parent_id IS NULL;
INSERT INTO session_labels SELECT id, key, account_id, value FROM sessions, json_each_text(labels);
INSERT INTO session_users
    SELECT DISTINCT root_id, speaker, account_id FROM sessions JOIN (
        SELECT session_id, speaker_of(item) AS speaker FROM history
        UNION ALL SELECT session_id, speaker_of(item) FROM inputs
        UNION ALL SELECT session_id, user_name FROM turns
    ) AS spoken ON session_id = id WHERE speaker <> '';

CREATE INDEX sessions_by_activity ON session_details (account_id, update_time, session_id);
CREATE INDEX sessions_of_user ON session_details (account_id, user_name, session_id)
    WHERE user_name <> '';
CREATE INDEX sessions_of_user_by_activity
    ON session_details (account_id, user_name, update_time, session_id) WHERE user_name <> '';
CREATE INDEX sessions_by_label ON session_labels (account_id, key, value, session_id);
CREATE INDEX sessions_by_speaker ON session_users (account_id, user_name);

ALTER TABLE turns ADD COLUMN agent_version integer NOT NULL DEFAULT 0;
CREATE INDEX turns_of_account ON turns (account_id, state, id) WHERE parent_turn_id IS NULL;
CREATE INDEX turns_of_user ON turns (account_id, user_name, state, id)
    WHERE parent_turn_id IS NULL AND user_name <> '';
CREATE INDEX notes_of_user ON user_notes (account_id, user_name);

CREATE TABLE agents (
    account_id text NOT NULL,
    name text NOT NULL,
    version integer NOT NULL,
    body bytea NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now(),
    -- It stays for the sessions that use it.
    is_deleted boolean NOT NULL DEFAULT false,
    PRIMARY KEY (account_id, name, version)
);

ALTER TABLE artifacts
    ADD COLUMN name text NOT NULL DEFAULT '',
    -- Of a PDF that a provider would take as it is.
    ADD COLUMN pages integer NOT NULL DEFAULT 0,
    -- The artifact that has a file's text in UTF-8, which may be this one.
    ADD COLUMN text_id text NOT NULL DEFAULT '',
    ADD COLUMN text_bytes bigint NOT NULL DEFAULT 0,
    ADD COLUMN problem text NOT NULL DEFAULT '';

-- Further sessions whose history shows an artifact. One of them inherits it when its own goes.
CREATE TABLE artifact_shares (
    root_session_id text NOT NULL,
    artifact_id text NOT NULL,
    PRIMARY KEY (root_session_id, artifact_id)
);
CREATE INDEX shares_of_artifact ON artifact_shares (artifact_id);

CREATE TABLE erasures (
    account_id text NOT NULL,
    user_name text NOT NULL,
    create_time timestamptz NOT NULL,
    -- All the user's sessions have been hidden and their notes deleted, so later ones are spared.
    is_hidden boolean NOT NULL,
    -- When a worker next takes it up. Null once it is done.
    due_time timestamptz,
    end_time timestamptz,
    PRIMARY KEY (account_id, user_name)
);
CREATE INDEX erasures_due ON erasures (due_time) WHERE due_time IS NOT NULL;

-- The hidden sessions of which an erasure may still find rows or objects.
CREATE TABLE erased_sessions (
    account_id text NOT NULL,
    user_name text NOT NULL,
    session_id text NOT NULL,
    PRIMARY KEY (account_id, user_name, session_id)
);
