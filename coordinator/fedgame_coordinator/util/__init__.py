"""Child processes and torch device selection."""
