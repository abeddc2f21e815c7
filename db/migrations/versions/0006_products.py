"""Forks, lists, erasure, stored agents and files."""

from turngate.db.migrations.scripts import run_script

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    run_script(__file__)
