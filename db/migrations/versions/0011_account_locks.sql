-- A foreign key makes each new session share a lock on its account's row. While one does, a statement
-- that locks that row and then updates it can deadlock with the next in line. No account is ever deleted.
ALTER TABLE sessions DROP CONSTRAINT sessions_account_id_fkey;
