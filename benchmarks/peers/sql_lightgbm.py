"""The SQL of features/DATABASE.TABLE.sql, then LightGBM.

A language model wrote the queries for this project, in one pass and without tuning. They are not an expert's.
Each reads `asked` (id, entity, time) and returns `id` and the features, from no row later than `time`.
"""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from boosting import fit_and_predict
from harness import Problem, run


def compute_features(problem: Problem, threads: int | None) -> pd.DataFrame:
    query = Path(__file__).with_name("features") / f"{problem.database}.{problem.entity_table}.sql"
    with duckdb.connect(config={"threads": threads} if threads else {}) as con:
        for name, frame in {**problem.tables, "asked": problem.rows.reset_index(names="id")}.items():
            con.from_df(frame).create(name)
        features = con.sql(query.read_text(encoding="utf-8")).df()
    return features.set_index("id").reindex(problem.rows.index).astype("float32")


def solve(problem: Problem, threads: int | None) -> np.ndarray:
    return fit_and_predict(problem, compute_features(problem, threads), threads)


if __name__ == "__main__":
    run(solve, warm_up=False)
