"""Generated databases, shared by the benchmarks and the tests."""
