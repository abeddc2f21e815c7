"""A model provider that follows a script."""
