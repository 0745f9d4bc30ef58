"""The coordinator: it enrolls stations, aggregates their uploads, and serves the fleet page."""
