"""General utilities: errors, serialization, time parsing, retry, atomic files and SQLite."""
