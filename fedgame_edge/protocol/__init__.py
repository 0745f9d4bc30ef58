"""The wire protocol between a station and its coordinator. Both sides use this code. No I/O."""
