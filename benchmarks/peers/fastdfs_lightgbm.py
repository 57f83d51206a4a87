"""fastdfs at its default depth, then LightGBM.

It runs in the environment of requirements-fastdfs.txt, so it imports only its neighbours from this project.
"""

import fastdfs
import numpy as np
import pandas as pd
from boosting import fit_and_predict
from fastdfs import transform
from harness import Problem, run

CUTOFF = "seen_at"


def convert_to_keys(values: pd.Series) -> pd.Series:
    """fastdfs compares keys as text, and a link with NULLs arrives as floats, which would read '7.0'."""
    whole = values.astype("Int64") if values.dtype.kind == "f" else values
    return whole.astype(str).where(values.notna(), None)


def compute_features(problem: Problem, threads: int | None) -> pd.DataFrame:
    specs = problem.specs
    keys = {table: spec["pkey"] for table, spec in specs.items() if spec.get("pkey")}
    links = [
        (table, column, parent, keys[parent])
        for table, spec in specs.items()
        for column, parent in (spec.get("fkeys") or {}).items()
        # Feature synthesis cannot follow a self link, nor one that is also its table's key.
        if parent != table and column != keys.get(table)
    ]
    tables = {table: frame.copy(deep=False) for table, frame in problem.tables.items()}
    for table, column in [*keys.items(), *(link[:2] for link in links)]:
        tables[table][column] = convert_to_keys(tables[table][column])
    times = {table: spec["time_col"] for table, spec in specs.items() if spec.get("time_col")}
    database = transform.RDBTransformPipeline(
        [
            transform.HandleDummyTable(),
            transform.FillMissingPrimaryKey(),
            transform.RDBTransformWrapper(transform.FeaturizeDatetime(features=["epochtime"])),
            transform.RDBTransformWrapper(transform.FilterColumn(drop_dtypes=["text"])),
            transform.RDBTransformWrapper(transform.CanonicalizeTypes()),
        ]
    )(fastdfs.create_rdb(tables, "benchmark", keys, links, times))

    table = problem.entity_table
    rows = pd.DataFrame({keys[table]: convert_to_keys(problem.rows["entity"]), CUTOFF: problem.rows["time"]})
    mappings = {keys[table]: f"{table}.{keys[table]}"}
    if not problem.is_forecast:
        # The row itself is the target frame, so that its parents' histories are within the depth.
        rows = rows.merge(database.get_table(table), on=keys[table], how="left")
        mappings = {column: f"{parent}.{key}" for child, column, parent, key in links if child == table} or mappings
    config = fastdfs.DFSConfig(include_cutoff_time=True, dfs2sql_threads=threads)
    features = fastdfs.compute_dfs_features(database, rows, mappings, CUTOFF, config)
    return convert_to_matrix(features.drop(columns=list({keys[table], *mappings})))


def convert_to_matrix(features: pd.DataFrame) -> pd.DataFrame:
    """Dates become ages, which trees can carry into the future, and text becomes categories."""
    now = features.pop(CUTOFF).astype("datetime64[ns]").astype("int64")
    columns = []
    for name, values in features.items():
        if values.dtype.kind == "M":
            continue
        if "epochtime" in name and "STD(" not in name:
            columns.append((now - values.astype(float)).astype("float32"))
        elif values.dtype.kind in "biuf":
            columns.append(values.astype("float32"))
        else:
            columns.append(values.astype(str).astype("category"))
    return pd.DataFrame({f"f{index}": values for index, values in enumerate(columns)})


def solve(problem: Problem, threads: int | None) -> np.ndarray:
    return fit_and_predict(problem, compute_features(problem, threads), threads)


if __name__ == "__main__":
    run(solve)
