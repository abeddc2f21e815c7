-- Text from users and models is stored as `json` or `bytea`, which take NUL and keep key order.
-- Only sessions refer to accounts by foreign key: the check would lock the hottest row.

CREATE TABLE accounts (
    id text PRIMARY KEY,
    balance_micros bigint NOT NULL DEFAULT 0,
    held_micros bigint NOT NULL DEFAULT 0,
    open_calls integer NOT NULL DEFAULT 0,
    last_sequence bigint NOT NULL DEFAULT 0,
    last_admit_time timestamptz NOT NULL DEFAULT 'epoch',
    -- Until then, turns may be waiting for this account's holds or slots.
    contended_until timestamptz NOT NULL DEFAULT 'epoch',
    -- Raised whenever a limit is set, so zero means that there are none.
    limits_version bigint NOT NULL DEFAULT 0,
    credit_line_micros bigint NOT NULL DEFAULT 0,
    markup_percent numeric NOT NULL DEFAULT 0,
    low_balance_micros bigint NOT NULL DEFAULT 0,
    max_concurrent_calls integer NOT NULL DEFAULT 0,
    artifact_quota_bytes bigint NOT NULL DEFAULT 5368709120,
    artifact_bytes bigint NOT NULL DEFAULT 0,
    create_time timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT never_overspent CHECK (balance_micros + credit_line_micros >= held_micros),
    CONSTRAINT nothing_released_twice CHECK (least(held_micros, open_calls, artifact_bytes) >= 0)
) WITH (fillfactor = 50);

CREATE TABLE api_keys (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    secret_sha256 bytea NOT NULL UNIQUE,
    create_time timestamptz NOT NULL DEFAULT now(),
    revoke_time timestamptz
);
CREATE INDEX api_keys_of_account ON api_keys (account_id, id);

-- Idempotency keys.
CREATE TABLE requests (
    account_id text NOT NULL,
    rpc text NOT NULL,
    request_id text NOT NULL,
    digest bytea NOT NULL,
    result json NOT NULL,
    session_id text,
    PRIMARY KEY (account_id, rpc, request_id)
);
CREATE INDEX requests_of_session ON requests (session_id);

CREATE TABLE sessions (
    id text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    root_id text NOT NULL,
    parent_id text,
    delegate_name text,
    workspace text NOT NULL,
    agent bytea NOT NULL,
    title text NOT NULL DEFAULT '',
    wants_title boolean NOT NULL DEFAULT false,
    labels json NOT NULL DEFAULT '{}',
    muted_notes text[] NOT NULL DEFAULT '{}',
    -- Raised by every transaction that locks it, but not by deltas.
    version bigint NOT NULL DEFAULT 0,
    -- Stays set after a cancel, until the cancelled attempt has stopped.
    active_turn_id text,
    queue text[] NOT NULL DEFAULT '{}',
    last_sequence bigint NOT NULL DEFAULT 0,
    last_position bigint NOT NULL DEFAULT 0,
    context json NOT NULL DEFAULT '{}',
    -- The active turn's model call in flight, and how many of its deltas are stored.
    open_call_id text,
    delta_count integer NOT NULL DEFAULT 0,
    deltas_pruned_through bigint NOT NULL DEFAULT 0,
    charged_micros bigint NOT NULL DEFAULT 0,
    create_time timestamptz NOT NULL DEFAULT now(),
    -- When its last turn ended; null while it has one.
    idle_since timestamptz DEFAULT now(),
    delete_time timestamptz,
    CONSTRAINT queue_waits_for_a_turn CHECK (active_turn_id IS NOT NULL OR queue = '{}')
) WITH (fillfactor = 80);
CREATE INDEX sessions_of_account ON sessions (account_id, id) WHERE parent_id IS NULL;
CREATE INDEX sessions_of_workspace ON sessions (account_id, workspace, id) WHERE parent_id IS NULL;
CREATE INDEX sessions_of_root ON sessions (root_id) WHERE parent_id IS NOT NULL;
CREATE UNIQUE INDEX one_delegate_per_name ON sessions (parent_id, delegate_name)
    WHERE delegate_name IS NOT NULL;
CREATE INDEX sessions_idle ON sessions (idle_since)
    WHERE parent_id IS NULL AND idle_since IS NOT NULL;
CREATE INDEX sessions_deleted ON sessions (delete_time) WHERE delete_time IS NOT NULL;

CREATE TABLE turns (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    session_id text NOT NULL REFERENCES sessions,
    root_turn_id text NOT NULL,
    parent_turn_id text,
    user_name text NOT NULL,
    model text NOT NULL,
    agent bytea NOT NULL,
    plan json NOT NULL,
    traceparent text NOT NULL,
    create_time timestamptz NOT NULL,
    first_sequence bigint NOT NULL,
    state text NOT NULL DEFAULT 'queued',
    generation bigint NOT NULL DEFAULT 0,
    progress json NOT NULL DEFAULT '{}',
    -- Of the last fenced write, so that an attempt can tell whether one without an answer committed.
    write_id bigint NOT NULL DEFAULT 0,
    progress_time timestamptz NOT NULL DEFAULT now(),
    charged_micros bigint NOT NULL DEFAULT 0,
    open_actions integer NOT NULL DEFAULT 0,
    wait_reason text,
    wait_detail text NOT NULL DEFAULT '',
    wait_until timestamptz,
    -- The line that it stands in after admission refused it, until it is admitted.
    wait_line text,
    -- The newest activity that claimed it, and whether that may still be running.
    attempt_time timestamptz,
    attempt_number integer NOT NULL DEFAULT 0,
    attempt_open boolean NOT NULL DEFAULT false,
    worker_id text,
    wake bigint NOT NULL DEFAULT 0,
    wake_seen bigint NOT NULL DEFAULT 0,
    -- When the reconciler next looks at its workflow.
    check_time timestamptz,
    stop_reason text,
    failure_code text,
    end_message text NOT NULL DEFAULT '',
    output bytea NOT NULL DEFAULT '',
    end_time timestamptz,
    end_sequence bigint,
    deltas_pruned boolean NOT NULL DEFAULT false,
    CONSTRAINT ended_at_a_time CHECK (
        (state IN ('queued', 'running', 'waiting')) = (end_time IS NULL)),
    CONSTRAINT every_wait_has_a_deadline CHECK ((state = 'waiting') = (wait_until IS NOT NULL))
) WITH (fillfactor = 70);
CREATE UNIQUE INDEX one_active_turn_per_session ON turns (session_id)
    WHERE state IN ('running', 'waiting');
CREATE INDEX turns_of_session ON turns (session_id, first_sequence);
CREATE INDEX turns_to_check ON turns (check_time) WHERE check_time IS NOT NULL;
CREATE INDEX turns_in_line ON turns (wait_line, account_id) WHERE wait_line IS NOT NULL;
CREATE INDEX turns_to_prune ON turns (end_time) WHERE end_time IS NOT NULL AND NOT deltas_pruned;

-- Input that no turn has taken yet.
CREATE TABLE inputs (
    session_id text NOT NULL,
    id text NOT NULL,
    item json NOT NULL,
    -- Of steering: what it will run with if it becomes a turn of its own.
    agent bytea,
    plan json,
    PRIMARY KEY (session_id, id)
);

-- A step reserves the positions after it for its results: one each, in call order.
CREATE TABLE history (
    session_id text NOT NULL,
    position bigint NOT NULL,
    turn_id text NOT NULL,
    item json NOT NULL,
    PRIMARY KEY (session_id, position)
);

CREATE TABLE events (
    session_id text NOT NULL,
    sequence bigint NOT NULL,
    turn_id text NOT NULL,
    generation bigint NOT NULL,
    time timestamptz NOT NULL,
    is_delta boolean NOT NULL,
    -- A turngate.v1.Event without the fields that have columns.
    body bytea NOT NULL,
    PRIMARY KEY (session_id, sequence)
);

CREATE TABLE actions (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    session_id text NOT NULL,
    turn_id text NOT NULL,
    root_turn_id text NOT NULL,
    body bytea NOT NULL,
    state text NOT NULL DEFAULT 'open' CHECK (state IN ('open', 'resolved', 'expired', 'closed')),
    answer_digest bytea
);
CREATE INDEX actions_open ON actions (root_turn_id) WHERE state = 'open';
CREATE INDEX actions_of_session ON actions (session_id);

CREATE TABLE refused_writes (
    session_id text NOT NULL,
    turn_id text NOT NULL,
    generation bigint NOT NULL,
    name text NOT NULL,
    worker_id text NOT NULL,
    time timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX refused_writes_of_session ON refused_writes (session_id);

-- A worker's sign of life is the lease on its holds.
CREATE TABLE workers (
    id text PRIMARY KEY,
    seen_time timestamptz NOT NULL
);

-- A call is a hold until it is settled.
CREATE TABLE model_calls (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    session_id text NOT NULL,
    turn_id text NOT NULL,
    root_session_id text NOT NULL,
    root_turn_id text NOT NULL,
    workspace text NOT NULL,
    user_name text NOT NULL,
    generation bigint NOT NULL,
    worker_id text NOT NULL,
    provider text NOT NULL,
    terms json NOT NULL,
    shown json NOT NULL,
    hold_micros bigint NOT NULL,
    hold_tokens bigint NOT NULL,
    -- The UTC day whose limits it counts against.
    day date NOT NULL,
    after_sequence bigint NOT NULL,
    admit_time timestamptz NOT NULL,
    expire_time timestamptz NOT NULL,
    settle_time timestamptz,
    awaits_correction boolean NOT NULL DEFAULT false
);
CREATE INDEX holds_of_account ON model_calls (account_id) WHERE settle_time IS NULL;
CREATE INDEX model_calls_of_turn ON model_calls (turn_id);

CREATE TABLE limits (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    scope text NOT NULL,
    subject text NOT NULL,
    meter text NOT NULL,
    -- `day`, `month`, or empty for a ceiling.
    period text NOT NULL,
    set_by_admin boolean NOT NULL,
    amount bigint NOT NULL CHECK (amount >= 0),
    -- The start of the last period in which LimitReached was recorded for this amount.
    reached_in date,
    UNIQUE (account_id, scope, subject, meter, period, set_by_admin)
);

-- Running totals, so that reading a limit never reads the ledger.
CREATE TABLE spend (
    account_id text NOT NULL,
    scope text NOT NULL,
    subject text NOT NULL,
    day date NOT NULL,
    cost bigint NOT NULL,
    tokens bigint NOT NULL,
    turns bigint NOT NULL,
    PRIMARY KEY (account_id, scope, subject, day)
) WITH (fillfactor = 50);

CREATE TABLE ledger (
    account_id text NOT NULL,
    sequence bigint NOT NULL,
    -- `serial` is insertion order. `position` is the place in the feed, stamped after commit.
    serial bigint GENERATED ALWAYS AS IDENTITY,
    position bigint,
    id text NOT NULL,
    time timestamptz NOT NULL,
    kind text NOT NULL,
    amount_micros bigint NOT NULL,
    balance_after_micros bigint NOT NULL,
    -- A turngate.v1.BillingEvent without the fields that have columns.
    body bytea NOT NULL,
    model_call_id text,
    -- Of a usage record, for totals.
    model text,
    workspace text,
    user_name text,
    session_id text,
    cost_micros bigint,
    -- Input, cache read, cache write, output, reasoning.
    tokens bigint[],
    PRIMARY KEY (account_id, sequence)
);
CREATE UNIQUE INDEX one_record_per_call ON ledger (model_call_id, kind)
    WHERE kind IN ('usage_recorded', 'usage_corrected');
CREATE INDEX refunds_of_call ON ledger (model_call_id) WHERE kind = 'charge_refunded';
CREATE INDEX ledger_by_time ON ledger (account_id, time);
CREATE UNIQUE INDEX ledger_feed ON ledger (position) WHERE position IS NOT NULL;
CREATE INDEX ledger_unstamped ON ledger (serial) WHERE position IS NULL;

CREATE FUNCTION refuse_ledger_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the ledger is append-only';
END $$;
CREATE TRIGGER ledger_is_append_only
    BEFORE DELETE OR TRUNCATE OR UPDATE OF account_id, sequence, id, time, kind, amount_micros,
        balance_after_micros, body, model_call_id, model, workspace, user_name, session_id,
        cost_micros, tokens
    ON ledger EXECUTE FUNCTION refuse_ledger_change();
CREATE TRIGGER ledger_is_stamped_once BEFORE UPDATE OF position ON ledger
    FOR EACH ROW WHEN (OLD.position IS NOT NULL) EXECUTE FUNCTION refuse_ledger_change();

-- Turn endings and pending actions, for sinks. They hold no content.
CREATE TABLE notices (
    serial bigint GENERATED ALWAYS AS IDENTITY,
    position bigint,
    id text NOT NULL,
    account_id text NOT NULL,
    time timestamptz NOT NULL,
    kind text NOT NULL,
    data json NOT NULL
);
CREATE UNIQUE INDEX notices_feed ON notices (position) WHERE position IS NOT NULL;
CREATE INDEX notices_unstamped ON notices (serial) WHERE position IS NULL;

CREATE TABLE feeds (
    topic text PRIMARY KEY,
    last_position bigint NOT NULL DEFAULT 0
);
INSERT INTO feeds (topic) VALUES ('billing'), ('turns');

CREATE TABLE sinks (
    name text NOT NULL,
    topic text NOT NULL REFERENCES feeds,
    position bigint NOT NULL DEFAULT 0,
    -- Who delivers, until when. A replay ends the lease.
    lease text,
    lease_time timestamptz NOT NULL DEFAULT 'epoch',
    last_error text NOT NULL DEFAULT '',
    PRIMARY KEY (name, topic)
);

CREATE TABLE parked_events (
    sink text NOT NULL,
    topic text NOT NULL,
    position bigint NOT NULL,
    event_id text NOT NULL,
    event_time timestamptz NOT NULL,
    reason text NOT NULL,
    PRIMARY KEY (sink, topic, position)
);

CREATE TABLE artifacts (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    root_session_id text NOT NULL,
    media_type text NOT NULL,
    size_bytes bigint NOT NULL,
    sha256 text NOT NULL,
    -- Quota is taken in the first two states.
    state text NOT NULL CHECK (state IN ('reserved', 'ready', 'expired', 'deleted', 'abandoned')),
    -- When the sweep takes it; null once its object is gone.
    sweep_time timestamptz
);
CREATE INDEX artifacts_to_sweep ON artifacts (sweep_time) WHERE sweep_time IS NOT NULL;
CREATE INDEX artifacts_of_session ON artifacts (root_session_id);

CREATE TABLE notes (
    account_id text NOT NULL,
    workspace text NOT NULL,
    name text NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (account_id, workspace, name)
);
