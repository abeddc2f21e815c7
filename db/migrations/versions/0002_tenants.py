"""Access, keys' terms, users' notes, claims on actions, and fair waiting."""

from turngate.db.migrations.scripts import run_script

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_script(__file__)
