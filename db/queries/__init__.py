"""Reads and writes, in one module for each table or group of tables."""
