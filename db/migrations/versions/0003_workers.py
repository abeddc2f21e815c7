"""Workers' locks and leases."""

from turngate.db.migrations.scripts import run_script

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    run_script(__file__)
