"""Compares duckrt's multi-step demand forecasts with those of statsforecast and mlforecast, at several origins."""

import argparse
import logging
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

import duckrt
from benchmarks.datasets.demand_series import TASKS, DemandTask, load_series
from benchmarks.datasets.demand_situations import Situation, build_is_scored_sql, count_steps, load_tables
from duckrt.common.sql_text import quote_literal

LIBRARIES = ("statsforecast", "mlforecast")
PEER_SCRIPT = Path(__file__).parent / "peers" / "forecasters.py"
PROMOTION_SUFFIX = " with promotions"


def run_peer(task: DemandTask, series: pd.DataFrame, library: str, python: Path, output_file: Path) -> pd.DataFrame:
    """Return the forecasts of each method of `library`. An existing `output_file` is reused."""
    if not output_file.exists():
        series_file = output_file.with_suffix(".input")
        series.to_parquet(series_file)
        command = [python, PEER_SCRIPT, library, series_file, output_file, task.step_count, task.season_length]
        subprocess.run(list(map(str, command)), check=True)
        series_file.unlink()
    return pd.read_parquet(output_file)


def iter_duckrt_forecasts(
    task: DemandTask, arguments: argparse.Namespace, origin: str, step_count: int
) -> Iterator[pd.DataFrame]:
    variants = {"duckrt": ""}
    if task.promotion:
        variants[f"duckrt{PROMOTION_SUFFIX}"] = f", known_ahead := ['{task.event_table}.{task.promotion}']"
    with duckdb.connect(config={"threads": 1}) as connection:
        duckrt.register(connection)
        load_tables(connection, task, arguments.data, origin, arguments.situation)
        for method, variant in variants.items():
            start = time.process_time()
            forecast = connection.sql(
                f"SELECT {task.key} AS unique_id, step, prediction, median, lower, upper "
                f"FROM rt_predict('{task.entity_table}', 'sum({task.event_table}.{task.value})', '{origin}', "
                f"horizon := '{task.horizon}', steps := {step_count}{variant}, "
                f"model := {quote_literal(arguments.model)}) WHERE {build_is_scored_sql(task, arguments.situation)}"
            ).df()
            yield forecast.assign(method=method, cpu_seconds=time.process_time() - start)


def score_forecast(forecast: pd.DataFrame, actual: pd.DataFrame) -> dict[str, float]:
    """`coverage` omits the rows whose actual value and lower bound are both 0, which every interval covers."""
    rows = actual.merge(forecast, on=["unique_id", "step"], how="left")
    scores = {"mae": np.abs(rows["y"] - rows["median"]).mean(skipna=False), "cpu_seconds": rows["cpu_seconds"].max()}
    if "prediction" in rows:
        is_covered = rows["y"].between(rows["lower"], rows["upper"])
        scores["total_ratio"] = rows["prediction"].sum() / rows["y"].sum()
        scores["coverage"] = is_covered[(rows["y"] != 0) | (rows["lower"] != 0)].mean()
        scores["coverage_with_ties"] = is_covered.mean()
    return scores


def iter_scores(task: DemandTask, arguments: argparse.Namespace, cache_directory: Path) -> Iterator[dict[str, object]]:
    for origin in task.test_origins if arguments.split == "test" else task.validation_origins:
        series = load_series(task, arguments.data, origin)
        step_count = arguments.steps or count_steps(task, arguments.situation)
        forecasts = list(iter_duckrt_forecasts(task, arguments, origin, step_count))
        for library in LIBRARIES:
            if python := getattr(arguments, library):
                output_file = cache_directory / f"{task.name}-{origin}-{library}.parquet"
                peer_forecasts = run_peer(task, series, library, python, output_file)
                forecasts += [frame for _, frame in peer_forecasts.groupby("method")]
        actual = series[series["step"].between(1, step_count)]
        if arguments.situation is not Situation.WHOLE_HISTORY:
            actual = actual[actual["unique_id"].isin(forecasts[0]["unique_id"])]
        for forecast in forecasts:
            keys = {"database": task.name, "origin": origin, "method": forecast["method"].iloc[0]}
            yield keys | score_forecast(forecast, actual)


def compute_error_ratios(summary: pd.DataFrame) -> pd.Series:
    """Return duckrt's MAE over the best peer's. A peer reads promotions only where duckrt does."""
    ratios = {}
    for (database, method), mae in summary["mae"].items():
        peers = summary["mae"][database].filter(regex="^(?!duckrt)")
        if not method.endswith(PROMOTION_SUFFIX):
            peers = peers[~peers.index.str.endswith(PROMOTION_SUFFIX)]
        if method.startswith("duckrt"):
            ratios[database, method] = mae / peers.min()
    return pd.Series(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the databases")
    parser.add_argument("--tasks", nargs="+", choices=[task.name for task in TASKS])
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--steps", type=int, help="score only this many of each task's steps")
    parser.add_argument("--situation", type=Situation, choices=list(Situation), default=Situation.WHOLE_HISTORY)
    parser.add_argument("--model", default="base")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' forecasts between runs")
    for library in LIBRARIES:
        parser.add_argument(f"--{library}", type=Path, metavar="PYTHON", help=f"the Python that has {library}")
    arguments = parser.parse_args()
    if arguments.situation is not Situation.WHOLE_HISTORY and any(getattr(arguments, name) for name in LIBRARIES):
        parser.error("the peers read the whole history, so they cannot be combined with --situation")
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    tasks = [task for task in TASKS if not arguments.tasks or task.name in arguments.tasks]
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = arguments.cache or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        scores = pd.DataFrame([row for task in tasks for row in iter_scores(task, arguments, cache_directory)])
    print(scores[scores["method"].str.startswith("duckrt")].round(4).to_string(index=False), end="\n\n")
    aggregations = dict.fromkeys(scores.columns[3:], "mean") | {"total_ratio": "median", "cpu_seconds": "median"}
    summary = scores.groupby(["database", "method"]).agg(aggregations)
    summary["mae_over_best_peer"] = compute_error_ratios(summary)
    print(summary.round(4).to_string(na_rep=""))


if __name__ == "__main__":
    main()
