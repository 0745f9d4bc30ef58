"""Each module is one `make bench-NAME`: it prints a table, and exits 1 on a missed target."""
