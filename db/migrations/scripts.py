"""Running the SQL file that lies beside a migration."""

from pathlib import Path

from alembic import op
from sqlalchemy.util import await_


def run_script(migration_file: str) -> None:
    # Only the driver's own `execute` takes a script of several statements.
    driver = op.get_bind().connection.driver_connection
    assert driver is not None
    await_(driver.execute(Path(migration_file).with_suffix(".sql").read_text()))
