"""The life of sessions and turns. Start at `drafts` and `writer`."""
