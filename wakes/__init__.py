"""The link to Temporal: connecting, registering, and waking turns' workflows."""
