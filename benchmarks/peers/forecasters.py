"""Forecasts the series of a Parquet file with statsforecast or mlforecast, in that library's own environment.

Usage: forecasters.py LIBRARY SERIES_FILE OUTPUT_FILE STEP_COUNT SEASON_LENGTH
"""

import sys
import time
import warnings
from collections.abc import Iterator

import pandas as pd

MAX_ETS_SEASON_LENGTH = 24  # AutoETS has one state for each window of a season

Forecasts = Iterator[tuple[str, pd.DataFrame]]  # the method's name, and a frame whose last column is its forecast


def iter_statsforecast(history: pd.DataFrame, future: pd.DataFrame, step_count: int, season_length: int) -> Forecasts:
    from statsforecast import StatsForecast
    from statsforecast.models import AutoETS, Naive, SeasonalNaive, Theta, WindowAverage

    ets = AutoETS(season_length=season_length if season_length <= MAX_ETS_SEASON_LENGTH else 1)
    for model in (Naive(), SeasonalNaive(season_length), WindowAverage(12), Theta(season_length), ets):
        forecaster = StatsForecast([model], freq=1, fallback_model=Naive())
        yield model.alias, forecaster.forecast(df=history[["unique_id", "ds", "y"]], h=step_count)


def iter_mlforecast(history: pd.DataFrame, future: pd.DataFrame, step_count: int, season_length: int) -> Forecasts:
    from lightgbm import LGBMRegressor
    from mlforecast import MLForecast
    from mlforecast.lag_transforms import RollingMean
    from mlforecast.target_transforms import LocalStandardScaler

    def get_season_position(window: int) -> int:
        return window % season_length

    for covariates in ([], ["promotion"]) if history["promotion"].any() else ([],):
        forecaster = MLForecast(
            [LGBMRegressor(objective="l1", n_estimators=300, learning_rate=0.05, n_jobs=1, verbose=-1)],
            freq=1,
            lags=[1, 2, 3, 4, 6, season_length],
            lag_transforms={1: [RollingMean(3), RollingMean(12)]},
            date_features=[get_season_position],
            target_transforms=[LocalStandardScaler()],
        )
        forecaster.fit(history[["unique_id", "ds", "y", *covariates]], static_features=[])
        known_values = future[["unique_id", "ds", *covariates]] if covariates else None
        name = "LightGBM with promotions" if covariates else "LightGBM"
        yield name, forecaster.predict(step_count, X_df=known_values)


def main() -> None:
    library, series_file, output_file, step_count, season_length = sys.argv[1:]
    warnings.simplefilter("ignore")
    series = pd.read_parquet(series_file).rename(columns={"step": "ds"})
    iter_forecasts = {"statsforecast": iter_statsforecast, "mlforecast": iter_mlforecast}[library]
    __import__(library)  # so that no method is charged for the import
    results = []
    start = time.process_time()
    history = series[series["ds"] <= 0]
    future = series[series["ds"] > 0].drop(columns="y")
    for method, frame in iter_forecasts(history, future, int(step_count), int(season_length)):
        columns = {"unique_id": frame["unique_id"], "step": frame["ds"], "median": frame.iloc[:, -1].clip(lower=0)}
        constants = {"method": f"{library} {method}", "cpu_seconds": time.process_time() - start}
        results.append(pd.DataFrame(columns | constants))
        start = time.process_time()
    pd.concat(results).to_parquet(output_file)


if __name__ == "__main__":
    main()
