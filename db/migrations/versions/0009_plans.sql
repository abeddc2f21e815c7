-- A plan's limits are rows of `limits`, with 'plan ' and its name in place of an account's id.
CREATE TABLE plans (
    name text PRIMARY KEY,
    -- A turngate.v1.Plan. The other columns repeat the parts that queries need.
    body bytea NOT NULL,
    monthly_credit_micros bigint NOT NULL,
    markup_percent numeric NOT NULL,
    models text[] NOT NULL,
    tools text[] NOT NULL
);

CREATE TABLE grants (
    id text PRIMARY KEY,
    account_id text NOT NULL,
    source text NOT NULL,
    request_id text NOT NULL,
    amount_micros bigint NOT NULL,
    -- As of the account's last reckoning. What has been charged since comes out of its first grant.
    remaining_micros bigint NOT NULL,
    priority integer NOT NULL,
    state text NOT NULL CHECK (state IN ('scheduled', 'active', 'spent', 'expiring', 'expired')),
    create_time timestamptz NOT NULL,
    effective_time timestamptz NOT NULL,
    expire_time timestamptz,
    void_time timestamptz,
    CONSTRAINT within_its_amount CHECK (remaining_micros BETWEEN 0 AND amount_micros)
);
CREATE INDEX grants_of_account ON grants (account_id, create_time, id);
CREATE INDEX grants_open ON grants (account_id) WHERE state IN ('scheduled', 'active', 'expiring');

-- More columns of an account. The release before prepares `SELECT *` on `accounts` itself.
CREATE TABLE account_credit (
    account_id text PRIMARY KEY REFERENCES accounts,
    plan text REFERENCES plans,
    -- Its markup replaces the plan's, even if it is zero.
    has_own_markup boolean NOT NULL DEFAULT false,
    -- The plan's period: when it ends, how much credit the account should have had in it, how much
    -- it has had, and how much of that paid back the credit line.
    anniversary timestamptz,
    renew_time timestamptz,
    entitled_micros bigint NOT NULL DEFAULT 0,
    period_micros bigint NOT NULL DEFAULT 0,
    repaid_micros bigint NOT NULL DEFAULT 0,
    -- The rest sums up its grants as of their last reckoning, which followed this billing event.
    reckoned_sequence bigint NOT NULL DEFAULT 0,
    -- The grant that is spent first, and the balance at which it will have run out.
    first_grant_id text,
    floor_micros bigint NOT NULL DEFAULT 0,
    -- Credit that has expired, and waits for calls that were admitted before then.
    expiring_micros bigint NOT NULL DEFAULT 0,
    -- When a grant next takes effect or expires, or the plan renews.
    due_time timestamptz
);
CREATE INDEX credit_due ON account_credit (due_time) WHERE due_time IS NOT NULL;

CREATE FUNCTION add_account_credit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO account_credit (account_id) VALUES (NEW.id);
    RETURN NULL;
END $$;
CREATE TRIGGER accounts_have_credit AFTER INSERT ON accounts
    FOR EACH ROW EXECUTE FUNCTION add_account_credit();

WITH opening AS (
    INSERT INTO grants (id, account_id, source, request_id, amount_micros, remaining_micros, priority,
        state, create_time, effective_time)
    SELECT 'grant_' || replace(gen_random_uuid()::text, '-', ''), id, 'balance', '', balance_micros,
        balance_micros, 0, 'active', create_time, create_time
    FROM accounts WHERE balance_micros > 0 RETURNING id, account_id)
INSERT INTO account_credit (account_id, reckoned_sequence, first_grant_id)
SELECT a.id, a.last_sequence, opening.id FROM accounts a LEFT JOIN opening ON opening.account_id = a.id;

-- The terms that apply to an account: its own, or else its plan's.
CREATE VIEW account_terms AS
SELECT a.id AS account_id, p.body AS plan,
    CASE WHEN c.has_own_markup OR a.markup_percent <> 0 THEN a.markup_percent
        ELSE coalesce(p.markup_percent, 0) END AS markup_percent,
    coalesce(nullif(own.models, '{}'), p.models, '{}') AS models,
    coalesce(nullif(own.tools, '{}'), p.tools, '{}') AS tools,
    a.balance_micros + a.credit_line_micros - c.expiring_micros AS room_micros, c.due_time
FROM accounts a JOIN account_credit c ON c.account_id = a.id
LEFT JOIN plans p ON p.name = c.plan LEFT JOIN account_access own ON own.account_id = a.id;

-- An account's own limits, and those of its plan that the admin has not replaced.
CREATE VIEW account_limits AS
SELECT id, account_id, '' AS plan, scope, subject, meter, period, set_by_admin, amount FROM limits
UNION ALL
SELECT l.id, c.account_id, c.plan, l.scope, l.subject, l.meter, l.period, l.set_by_admin, l.amount
FROM account_credit c JOIN limits l ON l.account_id = 'plan ' || c.plan
WHERE NOT EXISTS (SELECT FROM limits own WHERE own.account_id = c.account_id AND own.set_by_admin
    AND (own.scope, own.subject, own.meter, own.period) = (l.scope, l.subject, l.meter, l.period) OFFSET 0);

DROP FUNCTION matching_limits;
-- Given a subject for each scope: their own limits, and those for each in their scopes.
-- A statement that has waited for the account's lock still sees other tables as they were before.
-- Only a VOLATILE function sees what has been committed meanwhile.
CREATE FUNCTION matching_limits(account text, today date, scopes text[], subjects text[])
RETURNS TABLE (id text, plan text, scope text, subject text, is_for_each boolean, meter text,
    period text, period_start date, set_by_admin boolean, amount bigint, used bigint, held bigint)
LANGUAGE plpgsql VOLATILE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
    SELECT l.id, l.plan, l.scope, w.subject, l.subject = '*', l.meter, l.period, u.period_start,
        l.set_by_admin, l.amount, u.used, u.held
    FROM unnest(scopes, subjects) AS w (scope, subject), LATERAL (
        SELECT * FROM account_limits a WHERE a.account_id = account AND a.scope = w.scope
        AND a.subject IN (w.subject, '*') OFFSET 0
    ) AS l, limit_use(account, today, l.scope, w.subject, l.meter, l.period) AS u
    WHERE w.subject <> '' OR w.scope = 'account';
END $$;
