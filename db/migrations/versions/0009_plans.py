"""Plans, and credit in grants."""

from turngate.db.migrations.scripts import run_script

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    run_script(__file__)
