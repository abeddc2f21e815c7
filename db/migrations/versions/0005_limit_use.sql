-- How much of a limit one subject has used, and holds, in the period of a day.
-- A month is at most 31 rows of `spend`.
CREATE FUNCTION limit_use(account text, today date, its_scope text, whose text, meter text, period text)
RETURNS TABLE (period_start date, used bigint, held bigint) LANGUAGE sql STABLE AS $$
    SELECT span.first, coalesce(CASE its_scope
        WHEN 'turn' THEN (SELECT charged_micros FROM turns WHERE id = whose)
        WHEN 'session' THEN (SELECT charged_micros FROM sessions WHERE id = whose)
        ELSE (SELECT sum(CASE meter WHEN 'cost' THEN cost WHEN 'tokens' THEN tokens ELSE turns END)
            FROM spend s WHERE (s.account_id, s.scope, s.subject) = (account, its_scope, whose)
            AND s.day >= span.first AND s.day < span.next)
        END, 0)::bigint,
        (SELECT coalesce(sum(CASE meter WHEN 'cost' THEN hold_micros WHEN 'tokens' THEN hold_tokens END), 0)
            FROM model_calls c WHERE c.account_id = account AND settle_time IS NULL
            AND c.day >= span.first AND c.day < span.next
            AND whose = CASE its_scope WHEN 'workspace' THEN workspace WHEN 'user' THEN user_name
                WHEN 'session' THEN root_session_id WHEN 'turn' THEN root_turn_id ELSE '' END
        )::bigint
    FROM (
        SELECT CASE period WHEN 'day' THEN today
                WHEN 'month' THEN date_trunc('month', today::timestamp)::date
                ELSE '1970-01-01' END AS first,
            CASE period WHEN 'day' THEN today + 1
                WHEN 'month' THEN (date_trunc('month', today::timestamp) + interval '1 month')::date
                ELSE 'infinity' END AS next
        OFFSET 0
    ) AS span
$$;

-- Given a subject for each scope: their own limits, and those for each in their scopes.
-- A statement that has waited for the account's lock still sees other tables as they were before.
-- Only a VOLATILE function sees what has been committed meanwhile.
CREATE FUNCTION matching_limits(account text, today date, scopes text[], subjects text[])
RETURNS TABLE (id text, scope text, subject text, is_for_each boolean, meter text, period text,
    period_start date, set_by_admin boolean, amount bigint, used bigint, held bigint)
LANGUAGE plpgsql VOLATILE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
    SELECT l.id, l.scope, w.subject, l.subject = '*', l.meter, l.period, u.period_start, l.set_by_admin,
        l.amount, u.used, u.held
    FROM unnest(scopes, subjects) AS w (scope, subject), LATERAL (
        SELECT * FROM limits WHERE limits.account_id = account AND limits.scope = w.scope
        AND limits.subject IN (w.subject, '*') OFFSET 0
    ) AS l, limit_use(account, today, l.scope, w.subject, l.meter, l.period) AS u
    WHERE w.subject <> '' OR w.scope = 'account';
END $$;
