"""The initial schema."""

from pathlib import Path

from alembic import op
from sqlalchemy.util import await_

revision = "0001"
down_revision = None


def upgrade() -> None:
    # Only the driver's own `execute` takes a script of several statements.
    driver = op.get_bind().connection.driver_connection
    assert driver is not None
    await_(driver.execute(Path(__file__).with_suffix(".sql").read_text()))
