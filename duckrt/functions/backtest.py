"""rt_backtest: the prediction and the actual value of each row that rt_evaluate scores."""

from collections.abc import Iterator

from duckrt.evaluation.backtest import compute_backtest
from duckrt.heads.estimator import ENSEMBLE_METHOD
from duckrt.pipeline.database import prepare_database
from duckrt.pipeline.execution import ExecutionContext, ResultBatch
from duckrt.pipeline.results import sort_by_source_row, take_rows


def run_backtest(execution: ExecutionContext) -> Iterator[ResultBatch]:
    for result in compute_backtest(prepare_database(execution), [ENSEMBLE_METHOD]):
        predictions = result.predictions[ENSEMBLE_METHOD]
        query_index = predictions["query_index"]
        columns = sort_by_source_row(take_rows(result.key_columns, query_index) | predictions)
        yield {**columns, "anchor": [result.anchor] * len(query_index)}
