"""The coordinator's round logic: uploads, aggregation and replies. No I/O."""
