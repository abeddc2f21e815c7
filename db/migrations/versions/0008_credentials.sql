CREATE TABLE credentials (
    account_id text NOT NULL,
    -- Empty for the account's own.
    user_name text NOT NULL,
    name text NOT NULL,
    -- New each time that it is put. `version` rises each time that its token is refreshed.
    id text NOT NULL,
    version bigint NOT NULL,
    request_id text NOT NULL,
    kind text NOT NULL CHECK (kind IN ('secret', 'oauth', 'provider_key')),
    -- Encrypted under a key that Postgres never sees, and bound to the first three columns.
    sealed bytea NOT NULL,
    create_time timestamptz NOT NULL,
    -- Of an access token: when it expires, and from when it should be refreshed.
    expire_time timestamptz,
    refresh_time timestamptz,
    is_revoked boolean NOT NULL,
    -- The worker that has the sole right to refresh it, and until when.
    refresher_id text,
    refresher_until timestamptz,
    -- Set until every turn that asked for it before this time has been told to go on.
    wake_before timestamptz,
    PRIMARY KEY (account_id, user_name, name)
);
CREATE INDEX credentials_to_announce ON credentials (wake_before) WHERE wake_before IS NOT NULL;

-- Null in the rows of the release before.
ALTER TABLE actions
    -- What it is looked for by: the name of a caller's tool, or the credential that it waits for.
    ADD COLUMN topic text,
    ADD COLUMN expire_time timestamptz,
    -- The `request_id` of the poll that claimed it.
    ADD COLUMN poll_id text;
CREATE INDEX actions_unclaimed ON actions (account_id, topic, id)
    WHERE state = 'open' AND claim_expire_time IS NULL;
CREATE INDEX actions_polled ON actions (poll_id) WHERE state = 'open' AND poll_id IS NOT NULL;
