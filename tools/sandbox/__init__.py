"""A shell and files for an agent, in a folder whose state is committed with each call."""
