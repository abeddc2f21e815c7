"""Transports: they read requests and write responses, and leave the rest to `service`."""
