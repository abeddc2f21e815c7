"""What keeps one account's work from stalling another's: shares, threads and helper processes."""
