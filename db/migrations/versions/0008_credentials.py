"""Credentials, and actions that tool workers poll for."""

from turngate.db.migrations.scripts import run_script

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    run_script(__file__)
