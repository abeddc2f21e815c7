"""The embedded stack: Postgres, Temporal and S3 as child processes."""
