"""Attempts and upkeep: the I/O around the decisions in `turns`. Start at `attempt`."""
