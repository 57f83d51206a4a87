"""Temporal neighbor sampling in SQL: `builtin` for duckrt's own model, and `rtj` for RT-J."""
