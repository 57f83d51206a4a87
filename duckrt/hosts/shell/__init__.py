"""The stock DuckDB shell as a host. A small C extension forwards the scalar functions to a Python worker."""
