"""Postgres: the schema, the pool, queries and the one commit path. It makes no business decisions."""
