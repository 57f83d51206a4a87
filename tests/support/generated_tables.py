"""A connection for tables whose random values come from a hash, and so never change."""

import duckdb

import duckrt


def connect_with_uniform(script):
    """Run `script`, which may call draw_uniform(id, salt)."""
    con = duckdb.connect(config={"threads": 1})
    duckrt.register(con)
    con.execute(
        "CREATE TEMP MACRO draw_uniform(id, salt) AS (md5_number_lower(id || ':' || salt) % 999983 + 0.5) / 999983"
    )
    con.execute(script)
    return con
