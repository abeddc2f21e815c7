"""Model wire protocols, as typed deltas that end in a reply or a typed failure."""
