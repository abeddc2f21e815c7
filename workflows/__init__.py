"""Orchestration. Only ids, counters and short reasons pass through here."""
