"""Adapters that connect Python, the DuckDB shell and Ray to the runtime."""
