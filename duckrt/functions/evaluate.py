"""rt_evaluate: the metrics of each method in each fold of a backtest."""

from collections.abc import Iterator

import numpy as np

from duckrt.evaluation.backtest import ALL_METHODS, FoldResult, compute_backtest
from duckrt.evaluation.metrics import compute_metrics
from duckrt.evaluation.monitor import ScoredStep
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.tasks.query import PredictionQuery


def run_evaluate(execution: ExecutionContext) -> Iterator[ResultBatch]:
    database = prepare_database(execution)
    for result in compute_backtest(database, ALL_METHODS):
        yield from iter_metric_batches(database.query, result, database.plan.parameters.k)


def iter_metric_batches(query: PredictionQuery, result: FoldResult | ScoredStep, k: int) -> Iterator[ResultBatch]:
    for method, predictions in result.predictions.items():
        metrics = compute_metrics(query, predictions, result.row_count, k)
        constants = {"anchor": result.anchor, "step": result.step, "method": method, "rows": result.row_count}
        yield {
            **{name: [value] * len(metrics) for name, value in constants.items()},
            "metric": list(metrics),
            "value": np.array(list(metrics.values()), float),
        }
