-- A response is the part of a turn that one request of OpenAI's Responses API gets.
-- Its output is not stored here, but read from the turn's events.
CREATE TABLE responses (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    session_id text NOT NULL REFERENCES sessions ON DELETE CASCADE,
    turn_id text NOT NULL,
    -- The session's last event and last item before it, and what the turn had used by then.
    after_sequence bigint NOT NULL,
    after_position bigint NOT NULL,
    usage_before bytea NOT NULL,
    create_time timestamptz NOT NULL,
    -- Its session was made by the caller, and so outlasts its responses.
    in_conversation boolean NOT NULL,
    wants_json boolean NOT NULL,
    -- The model or stored agent that it was asked of. Empty for the session's own agent.
    model text NOT NULL,
    -- Its turn began before it, and may have run tools on the server.
    follows_tools boolean NOT NULL,
    -- The settings and the input items of its request, as they are shown again.
    settings json NOT NULL,
    input json NOT NULL,
    -- Of the request as it was sent, and of its input if that is a whole conversation.
    request_digest bytea NOT NULL,
    input_digest bytea,
    -- Set if it is not to be stored: when a worker next sees whether its session can go.
    check_time timestamptz
);
CREATE INDEX responses_of_session ON responses (session_id, after_sequence);
CREATE INDEX responses_by_request ON responses (request_digest);
CREATE INDEX responses_unstored ON responses (check_time) WHERE check_time IS NOT NULL;

-- How many requests with this key and body were told to try again, and have yet to.
CREATE TABLE refused_tries (
    digest bytea PRIMARY KEY,
    count bigint NOT NULL,
    expire_time timestamptz NOT NULL
);

-- Null in the rows of the release before.
ALTER TABLE actions ADD COLUMN call_id text;
CREATE INDEX actions_by_call ON actions (call_id) WHERE call_id IS NOT NULL;

CREATE TABLE session_tokens (
    secret_sha256 bytea PRIMARY KEY,
    -- The API key that made it.
    key_id text NOT NULL,
    session_id text NOT NULL REFERENCES sessions ON DELETE CASCADE,
    user_name text NOT NULL,
    may_approve boolean NOT NULL,
    expire_time timestamptz NOT NULL
);
CREATE INDEX tokens_of_session ON session_tokens (session_id);
CREATE INDEX tokens_by_expiry ON session_tokens (expire_time);
