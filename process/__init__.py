"""What a server process holds: for its whole life, and for one reading of its configuration."""
