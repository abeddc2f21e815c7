-- Workers of the last release leave all of these empty.
ALTER TABLE workers
    ADD COLUMN version text,
    ADD COLUMN max_attempts integer,
    ADD COLUMN is_draining boolean,
    -- The worker is lost if it is not seen for this long, or if its advisory lock is free.
    ADD COLUMN lease interval,
    ADD COLUMN lock_key bigint,
    ADD COLUMN lock_time timestamptz,
    -- When it stopped or was found lost. It is back if it has been seen since.
    ADD COLUMN gone_time timestamptz;
