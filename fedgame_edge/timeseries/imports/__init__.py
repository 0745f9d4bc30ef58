"""Validates, deduplicates and merges imported load."""
