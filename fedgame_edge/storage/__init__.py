"""A station's persistent state: all SQL, the write-ahead log, snapshots and migrations."""
