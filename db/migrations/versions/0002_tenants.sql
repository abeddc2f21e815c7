-- The release before runs on this schema until it has been replaced. It prepares `SELECT *` on
-- accounts, sessions and limits, so those tables gain no columns. It shows every row of `notes` to
-- all of a workspace, so users' own notes have another table.

-- The models and tools that an account may use. Without a row, both lists are empty.
CREATE TABLE account_access (
    account_id text PRIMARY KEY,
    models text[] NOT NULL,
    tools text[] NOT NULL
);

CREATE TABLE user_notes (
    account_id text NOT NULL,
    workspace text NOT NULL,
    user_name text NOT NULL,
    name text NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (account_id, workspace, user_name, name)
);

-- When LimitReached was last recorded. A limit on each user or workspace has a row for each.
-- This replaces `limits.reached_in`.
CREATE TABLE limits_reached (
    limit_id text NOT NULL REFERENCES limits ON DELETE CASCADE,
    subject text NOT NULL,
    period_start date NOT NULL,
    amount bigint NOT NULL,
    PRIMARY KEY (limit_id, subject)
);
INSERT INTO limits_reached (limit_id, subject, period_start, amount)
    SELECT id, subject, reached_in, amount FROM limits WHERE reached_in IS NOT NULL;

-- Since when the turn has been waiting for other calls to end. The longest wait is served first.
ALTER TABLE turns ADD COLUMN wait_since timestamptz;
CREATE INDEX turns_by_wait ON turns (account_id, wait_since) WHERE wait_line IS NOT NULL;
CREATE INDEX delegates_of_root ON turns (root_turn_id) WHERE parent_turn_id IS NOT NULL;

-- Who runs a caller's tool, and until when they are taken to be alive.
ALTER TABLE actions
    ADD COLUMN claimant text NOT NULL DEFAULT '',
    ADD COLUMN claim_expire_time timestamptz;
CREATE INDEX actions_claimed ON actions (claim_expire_time)
    WHERE state = 'open' AND claim_expire_time IS NOT NULL;

ALTER TABLE api_keys
    ADD COLUMN name text NOT NULL DEFAULT '',
    ADD COLUMN scopes text[] NOT NULL DEFAULT '{turns,billing}',
    ADD COLUMN expire_time timestamptz,
    ADD COLUMN last_used_time timestamptz;

-- Of a worker that was lost: the accounts whose work may have brought it down.
ALTER TABLE workers ADD COLUMN suspects text[];
