"""The tables as they are after the last migration. A test compares the two.

Text from users and models is `json` or `bytea`, which take NUL and keep the order of keys. The
migrations' SQL says what each column means, and adds what `MetaData` cannot describe: views,
functions, triggers and fill factors.
"""

from typing import Any

from sqlalchemy import (
    ARRAY,
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    DateTime,
    ForeignKeyConstraint,
    Identity,
    Index,
    Integer,
    Interval,
    LargeBinary,
    MetaData,
    Numeric,
    PrimaryKeyConstraint,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
    text,
)

metadata = MetaData()
Time, Texts = DateTime(timezone=True), ARRAY(Text)


def _required(kind: Any, names: str, default: str | None = None) -> list[Column[Any]]:
    value = None if default is None else text(default)
    return [Column(name, kind, nullable=False, server_default=value) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


def _index(name: str, columns: str, where: str | None = None) -> Index:
    return Index(name, *columns.split(), postgresql_where=where)


def _unique(name: str, columns: str, where: str) -> Index:
    return Index(name, *columns.split(), postgresql_where=where, unique=True)


def _goes_with_its_session() -> ForeignKeyConstraint:
    return ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE")


def _table(name: str, primary_key: str, *parts: Any) -> Table:
    return Table(name, metadata, *parts, PrimaryKeyConstraint(*primary_key.split()))


accounts = _table(
    "accounts",
    "id",
    *_required(Text, "id"),
    *_required(BigInteger, "balance_micros held_micros credit_line_micros low_balance_micros", "0"),
    *_required(BigInteger, "last_sequence limits_version artifact_bytes", "0"),
    *_required(BigInteger, "artifact_quota_bytes", "5368709120"),
    *_required(Integer, "open_calls max_concurrent_calls", "0"),
    *_required(Numeric, "markup_percent", "0"),
    *_required(Time, "last_admit_time contended_until", "'epoch'"),
    *_required(Time, "create_time", "now()"),
    CheckConstraint("balance_micros + credit_line_micros >= held_micros", "never_overspent"),
    CheckConstraint(
        "least(held_micros, open_calls, artifact_bytes) >= 0", "nothing_released_twice"
    ),
)
account_access = _table(
    "account_access",
    "account_id",
    *_required(Text, "account_id"),
    *_required(Texts, "models tools"),
)
plans = _table(
    "plans",
    "name",
    *_required(Text, "name"),
    *_required(LargeBinary, "body"),
    *_required(BigInteger, "monthly_credit_micros"),
    *_required(Numeric, "markup_percent"),
    *_required(Texts, "models tools"),
)
account_credit = _table(
    "account_credit",
    "account_id",
    *_required(Text, "account_id"),
    *_optional(Text, "plan first_grant_id"),
    *_required(Boolean, "has_own_markup", "false"),
    *_optional(Time, "anniversary renew_time due_time"),
    *_required(BigInteger, "entitled_micros period_micros repaid_micros", "0"),
    *_required(BigInteger, "reckoned_sequence floor_micros expiring_micros", "0"),
    ForeignKeyConstraint(["account_id"], ["accounts.id"]),
    ForeignKeyConstraint(["plan"], ["plans.name"]),
    _index("credit_due", "due_time", "due_time IS NOT NULL"),
)
grants = _table(
    "grants",
    "id",
    *_required(Text, "id account_id source request_id state"),
    *_required(BigInteger, "amount_micros remaining_micros"),
    *_required(Integer, "priority"),
    *_required(Time, "create_time effective_time"),
    *_optional(Time, "expire_time void_time"),
    CheckConstraint("state IN ('scheduled', 'active', 'spent', 'expiring', 'expired')"),
    CheckConstraint("remaining_micros BETWEEN 0 AND amount_micros", "within_its_amount"),
    _index("grants_of_account", "account_id create_time id"),
    _index("grants_open", "account_id", "state IN ('scheduled', 'active', 'expiring')"),
)
api_keys = _table(
    "api_keys",
    "id",
    *_required(Text, "id account_id"),
    *_required(LargeBinary, "secret_sha256"),
    *_required(Text, "name", "''"),
    *_required(Texts, "scopes", "'{turns,billing}'"),
    *_required(Time, "create_time", "now()"),
    *_optional(Time, "revoke_time expire_time last_used_time"),
    UniqueConstraint("secret_sha256"),
    _index("api_keys_of_account", "account_id id"),
)
requests = _table(
    "requests",
    "account_id rpc request_id",
    *_required(Text, "account_id rpc request_id"),
    *_required(LargeBinary, "digest"),
    *_required(JSON, "result"),
    *_optional(Text, "session_id"),
    _index("requests_of_session", "session_id"),
)

sessions = _table(
    "sessions",
    "id",
    *_required(Text, "id account_id root_id workspace"),
    *_optional(Text, "parent_id delegate_name active_turn_id open_call_id"),
    *_required(LargeBinary, "agent"),
    *_required(Text, "title", "''"),
    *_required(Boolean, "wants_title", "false"),
    *_required(JSON, "labels context", "'{}'"),
    *_required(Texts, "muted_notes queue", "'{}'"),
    *_required(BigInteger, "version last_sequence last_position", "0"),
    *_required(BigInteger, "deltas_pruned_through charged_micros", "0"),
    *_required(Integer, "delta_count", "0"),
    *_required(Time, "create_time", "now()"),
    Column("idle_since", Time, server_default=text("now()")),
    *_optional(Time, "delete_time"),
    # `account_id` has no foreign key, whose shared locks would let an account's commits deadlock.
    CheckConstraint("active_turn_id IS NOT NULL OR queue = '{}'", "queue_waits_for_a_turn"),
    _index("sessions_of_account", "account_id id", "parent_id IS NULL"),
    _index("sessions_of_workspace", "account_id workspace id", "parent_id IS NULL"),
    _index("sessions_of_root", "root_id", "parent_id IS NOT NULL"),
    _unique("one_delegate_per_name", "parent_id delegate_name", "delegate_name IS NOT NULL"),
    _index("sessions_idle", "idle_since", "parent_id IS NULL AND idle_since IS NOT NULL"),
    _index("sessions_deleted", "delete_time", "delete_time IS NOT NULL"),
)
session_details = _table(
    "session_details",
    "session_id",
    *_required(Text, "session_id account_id"),
    *_required(Time, "update_time", "now()"),
    *_required(Text, "user_name agent_name forked_from_id", "''"),
    *_required(Integer, "agent_version", "0"),
    _goes_with_its_session(),
    _index("sessions_by_activity", "account_id update_time session_id"),
    _index("sessions_of_user", "account_id user_name session_id", "user_name <> ''"),
    _index(
        "sessions_of_user_by_activity",
        "account_id user_name update_time session_id",
        "user_name <> ''",
    ),
)
session_labels = _table(
    "session_labels",
    "session_id key",
    *_required(Text, "session_id key account_id value"),
    _goes_with_its_session(),
    _index("sessions_by_label", "account_id key value session_id"),
)
session_users = _table(
    "session_users",
    "session_id user_name",
    *_required(Text, "session_id user_name account_id"),
    _goes_with_its_session(),
    _index("sessions_by_speaker", "account_id user_name"),
)
agents = _table(
    "agents",
    "account_id name version",
    *_required(Text, "account_id name"),
    *_required(Integer, "version"),
    *_required(LargeBinary, "body"),
    *_required(Time, "create_time", "now()"),
    *_required(Boolean, "is_deleted", "false"),
)
erasures = _table(
    "erasures",
    "account_id user_name",
    *_required(Text, "account_id user_name"),
    *_required(Time, "create_time"),
    *_required(Boolean, "is_hidden"),
    *_optional(Time, "due_time end_time"),
    _index("erasures_due", "due_time", "due_time IS NOT NULL"),
)
erased_sessions = _table(
    "erased_sessions",
    "account_id user_name session_id",
    *_required(Text, "account_id user_name session_id"),
)
turns = _table(
    "turns",
    "id",
    *_required(Text, "id account_id session_id root_turn_id user_name model traceparent"),
    *_optional(Text, "parent_turn_id wait_reason wait_line worker_id stop_reason failure_code"),
    *_required(LargeBinary, "agent"),
    *_required(JSON, "plan"),
    *_required(Time, "create_time"),
    *_required(BigInteger, "first_sequence"),
    *_required(Text, "state", "'queued'"),
    *_required(JSON, "progress", "'{}'"),
    *_required(Time, "progress_time", "now()"),
    *_required(BigInteger, "generation write_id charged_micros wake wake_seen", "0"),
    *_required(Integer, "open_actions attempt_number agent_version", "0"),
    *_required(Boolean, "attempt_open deltas_pruned", "false"),
    *_required(Text, "wait_detail end_message", "''"),
    *_required(LargeBinary, "output", "''"),
    *_optional(Time, "wait_until wait_since attempt_time check_time end_time"),
    *_optional(BigInteger, "end_sequence"),
    ForeignKeyConstraint(["session_id"], ["sessions.id"]),
    CheckConstraint(
        "(state IN ('queued', 'running', 'waiting')) = (end_time IS NULL)", "ended_at_a_time"
    ),
    CheckConstraint("(state = 'waiting') = (wait_until IS NOT NULL)", "every_wait_has_a_deadline"),
    _unique("one_active_turn_per_session", "session_id", "state IN ('running', 'waiting')"),
    _index("turns_of_session", "session_id first_sequence"),
    _index("turns_to_check", "check_time", "check_time IS NOT NULL"),
    _index("turns_in_line", "wait_line account_id", "wait_line IS NOT NULL"),
    _index("turns_by_wait", "account_id wait_since", "wait_line IS NOT NULL"),
    _index("turns_to_prune", "end_time", "end_time IS NOT NULL AND NOT deltas_pruned"),
    _index("turns_of_account", "account_id state id", "parent_turn_id IS NULL"),
    _index(
        "turns_of_user",
        "account_id user_name state id",
        "parent_turn_id IS NULL AND user_name <> ''",
    ),
    _index("delegates_of_root", "root_turn_id", "parent_turn_id IS NOT NULL"),
)
inputs = _table(
    "inputs",
    "session_id id",
    *_required(Text, "session_id id"),
    *_required(JSON, "item"),
    *_optional(LargeBinary, "agent"),
    *_optional(JSON, "plan"),
)
history = _table(
    "history",
    "session_id position",
    *_required(Text, "session_id turn_id"),
    *_required(BigInteger, "position"),
    *_required(JSON, "item"),
    Column("time", Time, server_default=text("now()")),
    *_optional(JSON, "context"),
)
single_events = _table(
    "single_events",
    "session_id sequence",
    *_required(Text, "session_id turn_id"),
    *_required(BigInteger, "sequence generation"),
    *_required(Time, "time"),
    *_required(Boolean, "is_delta"),
    *_required(LargeBinary, "body"),
)
delta_runs = _table(
    "delta_runs",
    "session_id sequence",
    *_required(Text, "session_id turn_id"),
    *_required(BigInteger, "sequence generation"),
    *_required(Time, "time"),
    *_required(LargeBinary, "body"),
    *_required(SmallInteger, "later_count", "0"),
    *_required(LargeBinary, "later", "''"),
    _goes_with_its_session(),
)
actions = _table(
    "actions",
    "id",
    *_required(Text, "id account_id session_id turn_id root_turn_id"),
    *_required(LargeBinary, "body"),
    *_required(Text, "state", "'open'"),
    *_optional(LargeBinary, "answer_digest"),
    *_required(Text, "claimant", "''"),
    *_optional(Time, "claim_expire_time expire_time"),
    *_optional(Text, "call_id topic poll_id"),
    _index(
        "actions_unclaimed", "account_id topic id", "state = 'open' AND claim_expire_time IS NULL"
    ),
    _index("actions_polled", "poll_id", "state = 'open' AND poll_id IS NOT NULL"),
    _index("actions_by_call", "call_id", "call_id IS NOT NULL"),
    CheckConstraint("state IN ('open', 'resolved', 'expired', 'closed')"),
    _index("actions_open", "root_turn_id", "state = 'open'"),
    _index("actions_of_session", "session_id"),
    _index(
        "actions_claimed", "claim_expire_time", "state = 'open' AND claim_expire_time IS NOT NULL"
    ),
)
credentials = _table(
    "credentials",
    "account_id user_name name",
    *_required(Text, "account_id user_name name id request_id kind"),
    *_required(BigInteger, "version"),
    *_required(LargeBinary, "sealed"),
    *_required(Time, "create_time"),
    *_required(Boolean, "is_revoked"),
    *_optional(Text, "refresher_id"),
    *_optional(Time, "expire_time refresh_time refresher_until wake_before"),
    CheckConstraint("kind IN ('secret', 'oauth', 'provider_key')"),
    _index("credentials_to_announce", "wake_before", "wake_before IS NOT NULL"),
)
responses = _table(
    "responses",
    "id",
    *_required(Text, "id account_id session_id turn_id model"),
    *_required(BigInteger, "after_sequence after_position"),
    *_required(LargeBinary, "usage_before request_digest"),
    *_required(Time, "create_time"),
    *_required(Boolean, "in_conversation wants_json follows_tools"),
    *_required(JSON, "settings input"),
    *_optional(LargeBinary, "input_digest"),
    *_optional(Time, "check_time"),
    _goes_with_its_session(),
    _index("responses_of_session", "session_id after_sequence"),
    _index("responses_by_request", "request_digest"),
    _index("responses_unstored", "check_time", "check_time IS NOT NULL"),
)
refused_tries = _table(
    "refused_tries",
    "digest",
    *_required(LargeBinary, "digest"),
    *_required(BigInteger, "count"),
    *_required(Time, "expire_time"),
)
session_tokens = _table(
    "session_tokens",
    "secret_sha256",
    *_required(LargeBinary, "secret_sha256"),
    *_required(Text, "key_id session_id user_name"),
    *_required(Boolean, "may_approve"),
    *_required(Time, "expire_time"),
    _goes_with_its_session(),
    _index("tokens_of_session", "session_id"),
    _index("tokens_by_expiry", "expire_time"),
)
refused_writes = _table(
    "refused_writes",
    "",
    *_required(Text, "session_id turn_id name worker_id"),
    *_required(BigInteger, "generation"),
    *_required(Time, "time", "now()"),
    _index("refused_writes_of_session", "session_id"),
)
workers = _table(
    "workers",
    "id",
    *_required(Text, "id"),
    *_required(Time, "seen_time"),
    *_optional(Texts, "suspects"),
    *_optional(Text, "version"),
    *_optional(Integer, "max_attempts"),
    *_optional(Boolean, "is_draining"),
    *_optional(Interval, "lease"),
    *_optional(BigInteger, "lock_key"),
    *_optional(Time, "lock_time gone_time"),
)
notes = _table(
    "notes",
    "account_id workspace name",
    *_required(Text, "account_id workspace name"),
    *_required(LargeBinary, "body"),
)
user_notes = _table(
    "user_notes",
    "account_id workspace user_name name",
    *_required(Text, "account_id workspace user_name name"),
    *_required(LargeBinary, "body"),
    _index("notes_of_user", "account_id user_name"),
)
artifacts = _table(
    "artifacts",
    "id",
    *_required(Text, "id account_id root_session_id media_type sha256 state"),
    *_required(BigInteger, "size_bytes"),
    *_optional(Time, "sweep_time"),
    CheckConstraint("state IN ('reserved', 'ready', 'expired', 'deleted', 'abandoned')"),
    *_required(Text, "name text_id problem", "''"),
    *_required(Integer, "pages", "0"),
    *_required(BigInteger, "text_bytes", "0"),
    *_required(Boolean, "is_in_parts", "false"),
    _index("artifacts_to_sweep", "sweep_time", "sweep_time IS NOT NULL"),
    _index("artifacts_of_session", "root_session_id"),
)
artifact_shares = _table(
    "artifact_shares",
    "root_session_id artifact_id",
    *_required(Text, "root_session_id artifact_id"),
    _index("shares_of_artifact", "artifact_id"),
)
sandbox_files = _table(
    "sandbox_files",
    "session_id start_position path",
    *_required(Text, "session_id kind sha256 artifact_id"),
    *_required(LargeBinary, "path target"),
    *_required(BigInteger, "start_position modify_nanoseconds size_bytes artifact_offset"),
    *_required(Integer, "mode"),
    *_optional(BigInteger, "end_position"),
    *_optional(Time, "end_time"),
    CheckConstraint("kind IN ('file', 'folder', 'link')"),
    _unique("current_files", "session_id path", "end_position IS NULL"),
    _index("files_to_prune", "end_time", "end_time IS NOT NULL"),
)
job_cancels = _table(
    "job_cancels",
    "call_id",
    *_required(Text, "call_id"),
    *_required(JSON, "context job"),
    *_required(Integer, "tries", "0"),
    *_required(Time, "due_time", "now()"),
    _index("job_cancels_due", "due_time"),
)
schedules = _table(
    "schedules",
    "id",
    *_required(Text, "id account_id cron time_zone session_id agent_name user_name turn_id"),
    *_required(JSON, "input"),
    *_required(Boolean, "is_paused"),
    *_required(Time, "create_time handled_time next_time"),
    *_required(LargeBinary, "last_firing"),
    *_required(BigInteger, "version"),
    *_optional(Time, "send_time"),
    _index("schedules_of_account", "account_id id"),
    _index("schedules_of_session", "session_id"),
    _index("schedules_to_send", "send_time", "send_time IS NOT NULL"),
)

model_calls = _table(
    "model_calls",
    "id",
    *_required(Text, "id account_id session_id turn_id root_session_id root_turn_id"),
    *_required(Text, "workspace user_name worker_id provider"),
    *_required(JSON, "terms shown"),
    *_required(BigInteger, "generation hold_micros hold_tokens after_sequence"),
    *_required(Date, "day"),
    *_required(Time, "admit_time expire_time"),
    *_optional(Time, "settle_time"),
    *_required(Boolean, "awaits_correction", "false"),
    _index("holds_of_account", "account_id", "settle_time IS NULL"),
    _index("model_calls_of_turn", "turn_id"),
)
limits = _table(
    "limits",
    "id",
    *_required(Text, "id account_id scope subject meter period"),
    *_required(Boolean, "set_by_admin"),
    *_required(BigInteger, "amount"),
    # Replaced by `limits_reached`.
    *_optional(Date, "reached_in"),
    CheckConstraint("amount >= 0"),
    UniqueConstraint("account_id", "scope", "subject", "meter", "period", "set_by_admin"),
)
limits_reached = _table(
    "limits_reached",
    "limit_id subject",
    *_required(Text, "limit_id subject"),
    *_required(Date, "period_start"),
    *_required(BigInteger, "amount"),
    ForeignKeyConstraint(["limit_id"], ["limits.id"], ondelete="CASCADE"),
)
spend = _table(
    "spend",
    "account_id scope subject day",
    *_required(Text, "account_id scope subject"),
    *_required(Date, "day"),
    *_required(BigInteger, "cost tokens turns"),
)
ledger = _table(
    "ledger",
    "account_id sequence",
    *_required(Text, "account_id id kind"),
    *_required(BigInteger, "sequence amount_micros balance_after_micros"),
    Column("serial", BigInteger, Identity(always=True)),
    *_required(Time, "time"),
    *_required(LargeBinary, "body"),
    *_optional(Text, "model_call_id model workspace user_name session_id"),
    *_optional(BigInteger, "position cost_micros"),
    *_optional(ARRAY(BigInteger), "tokens"),
    _unique(
        "one_record_per_call", "model_call_id kind", "kind IN ('usage_recorded', 'usage_corrected')"
    ),
    _index("refunds_of_call", "model_call_id", "kind = 'charge_refunded'"),
    _index("ledger_by_time", "account_id time"),
    _unique("ledger_feed", "position", "position IS NOT NULL"),
    _index("ledger_unstamped", "serial", "position IS NULL"),
)
notices = _table(
    "notices",
    "",
    Column("serial", BigInteger, Identity(always=True)),
    *_optional(BigInteger, "position"),
    *_required(Text, "id account_id kind"),
    *_required(Time, "time"),
    *_required(JSON, "data"),
    _unique("notices_feed", "position", "position IS NOT NULL"),
    _index("notices_unstamped", "serial", "position IS NULL"),
)
feeds = _table(
    "feeds",
    "topic",
    *_required(Text, "topic"),
    *_required(BigInteger, "last_position", "0"),
)
sinks = _table(
    "sinks",
    "name topic",
    *_required(Text, "name topic"),
    *_required(BigInteger, "position", "0"),
    *_optional(Text, "lease"),
    *_required(Time, "lease_time", "'epoch'"),
    *_required(Text, "last_error", "''"),
    ForeignKeyConstraint(["topic"], ["feeds.topic"]),
)
parked_events = _table(
    "parked_events",
    "sink topic position",
    *_required(Text, "sink topic event_id reason"),
    *_required(BigInteger, "position"),
    *_required(Time, "event_time"),
)
