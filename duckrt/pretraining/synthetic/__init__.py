"""Random relational databases, each a deterministic function of a seed.

`schema` samples the tables. `entities` and `activity` sample each entity's latent variables, `event_times` and
`events` turn those into timestamped rows, `columns` maps latent variables to observed columns, and `tables` writes the
result to DuckDB. `hierarchy`, `seasons`, `demand` and `quantities` sample series of demand, which `demand_tables` turns
into rows, and `panels` into arrays with no database.

All modules draw from one random generator, so adding or reordering a draw changes every later value. The numeric
literals in these modules are the parameters of the prior distribution.
"""

import numpy as np
from duckdb import DuckDBPyConnection

from duckrt.pretraining.sources import SourceDatabase
from duckrt.pretraining.synthetic.schema import sample_tables
from duckrt.pretraining.synthetic.state import GeneratorState
from duckrt.pretraining.synthetic.tables import write_tables


def generate_database(con: DuckDBPyConnection, seed: int) -> SourceDatabase:
    """Create a database of 8,000 to 60,000 rows in `con`. The same `seed` always gives the same database."""
    state = GeneratorState(np.random.default_rng(seed))
    return write_tables(con, state, sample_tables(state), f"synthetic-{seed}")
