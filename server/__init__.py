"""Wiring and running the API and worker processes."""
