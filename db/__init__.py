"""Schema, migrations and business transactions. No SQL lives elsewhere."""
