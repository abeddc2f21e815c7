"""What keeps one account's work from stalling another's: shares, tasks, threads and processes."""
