"""Turngate runs the turns of LLM agents. Public: `client`, `tools`, `tools.hooks`, `testing`."""
