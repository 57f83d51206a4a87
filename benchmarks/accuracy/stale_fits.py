"""Measures how a forecast's error grows with the age of its fit, on windows before the test period.

python -m benchmarks.accuracy.stale_fits --data DIRECTORY --threads 1
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from statistics import fmean, geometric_mean

import duckrt
from benchmarks.harness.protocols import Settings, connect
from duckrt.pretraining.sources import load_relbench_database, read_manifest

FIT_AGES = (0, 0.5, 1, 2)  # in horizons
SCORED_WINDOW_COUNT = 3


@dataclass(frozen=True)
class Forecast:
    database: str
    table: str
    target: str
    horizon_days: int
    active_days: int


FORECASTS = (
    Forecast("online-retail", "customers", "count(invoices.*) = 0", 30, 90),
    Forecast("movielens-small", "movies", "count(ratings.*)", 364, 364),
)


def measure_errors(forecast: Forecast, data_directory: Path, settings: Settings) -> dict[float, float]:
    """Return the mean log loss or MAE of the scored windows, for each of FIT_AGES."""
    directory = data_directory / forecast.database
    horizon = timedelta(forecast.horizon_days)
    test_start = datetime.fromisoformat(str(read_manifest(directory)["test_timestamp"]))
    ages_by_fit_time: dict[datetime, dict[datetime, float]] = defaultdict(dict)  # then by the scored window's end
    for index in range(SCORED_WINDOW_COUNT):
        window_end = test_start - index * horizon
        for age in FIT_AGES:
            ages_by_fit_time[window_end - (1 + age) * horizon][window_end] = age
    arguments = (
        f"'{forecast.table}', '{forecast.target}', horizon := '{forecast.horizon_days} days', "
        f"active := '{forecast.active_days} days'"
    )
    errors: dict[float, list[float]] = {age: [] for age in FIT_AGES}
    with connect(settings) as con:
        load_relbench_database(con, directory)
        duckrt.register(con)
        for fit_time, ages in ages_by_fit_time.items():
            con.execute(f"CREATE OR REPLACE TEMP TABLE model AS FROM rt_fit({arguments}, anchor := ?)", [fit_time])
            scores = con.execute(
                f"SELECT value FROM rt_evaluate({arguments}, anchor := ?, folds := 1, fitted := 'model') "
                "WHERE method = 'duckrt' AND metric IN ('log_loss', 'mae') ORDER BY anchor",
                [sorted(ages)],
            ).fetchall()
            for window_end, (error,) in zip(sorted(ages), scores, strict=True):
                errors[ages[window_end]].append(error)
    return {age: fmean(values) for age, values in errors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.stale_fits", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds the suite's databases")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    print(f"Error relative to a fit at the anchor, for a fit that is older by {FIT_AGES[1:]} horizons")
    ratios = []
    for forecast in FORECASTS:
        errors = measure_errors(forecast, args.data, Settings(threads=args.threads))
        ratios.append([errors[age] / errors[0] for age in FIT_AGES[1:]])
        print(forecast.database, forecast.target, *(f"{ratio:.3f}" for ratio in ratios[-1]), flush=True)
    print("Geometric mean", *(f"{geometric_mean(column):.3f}" for column in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
