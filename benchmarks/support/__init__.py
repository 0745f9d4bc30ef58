"""Load generators and reference implementations that only the benchmarks use."""
