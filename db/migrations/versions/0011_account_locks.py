"""A new session takes no lock on its account."""

from turngate.db.migrations.scripts import run_script

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    run_script(__file__)
