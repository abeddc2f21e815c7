"""Runs of deltas, each in one row."""

from turngate.db.migrations.scripts import run_script

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    run_script(__file__)
