"""Accounts' and users' secrets: encrypting them, reading them for a call, and refreshing tokens."""
