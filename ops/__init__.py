"""What an operator runs against a deployment: audit, inspect and doctor."""
