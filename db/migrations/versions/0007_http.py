"""Responses and session tokens."""

from turngate.db.migrations.scripts import run_script

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    run_script(__file__)
