"""Test fleets, fault injection and mock peers, shared by the tests and the benchmarks."""
