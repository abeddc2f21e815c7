"""Attempts and upkeep."""
