"""The columns that each function returns. They depend on types and arguments only, never on the data."""

from duckrt.planner.result_columns import ProbabilityMapColumn, ResultColumn, build_text_columns
from duckrt.schema.types import get_element_type
from duckrt.tasks.query import PredictionQuery, TaskType

# The columns of rt_predict that rt_explain repeats beside each attribution.
_EXPLAINED_COLUMNS = ("as_of", "step", "rank", "prediction", "probability", "score")

DRIFT_COLUMNS = [
    *build_text_columns("source_table", "source_column"),
    ResultColumn("drift", "DOUBLE"),
    *build_text_columns("training_value", "current_value", "change"),
]


def _get_numeric_type(query: PredictionQuery) -> str:
    return query.label_type if query.predicts_time else "DOUBLE"


def _get_prediction_type(query: PredictionQuery) -> str:
    if query.task_type in (TaskType.BINARY, TaskType.SURVIVAL):
        return "BOOLEAN"
    if query.task_type is TaskType.MULTICLASS:
        return query.label_type
    if query.task_type is TaskType.RANKING:
        return get_element_type(query.label_type)
    return _get_numeric_type(query)


def _build_step_columns(query: PredictionQuery) -> list[ResultColumn]:
    return [ResultColumn("step", "INTEGER")] if query.steps else []


def build_time_columns(query: PredictionQuery) -> list[ResultColumn]:
    return [ResultColumn("as_of", "TIMESTAMP"), *_build_step_columns(query)]


def _build_window_columns(query: PredictionQuery) -> list[ResultColumn]:
    """They come last, so that the other columns keep their positions."""
    return [ResultColumn(name, "TIMESTAMP") for name in ("window_start", "window_end") if query.steps]


def _build_value_columns(query: PredictionQuery) -> list[ResultColumn]:
    value_type = _get_prediction_type(query)
    prediction = ResultColumn("prediction", value_type)
    probability = ResultColumn("probability", "DOUBLE")
    if query.task_type is TaskType.BINARY:
        return [prediction, probability]
    if query.task_type is TaskType.SURVIVAL:
        return [probability, ResultColumn("median", "TIMESTAMP")]
    if query.task_type is TaskType.MULTICLASS:
        return [prediction, probability, ProbabilityMapColumn("probabilities", value_type)]
    if query.task_type is TaskType.RANKING:
        return [ResultColumn("rank", "INTEGER"), prediction, ResultColumn("score", "DOUBLE")]
    return [prediction, *(ResultColumn(name, value_type) for name in ("median", "lower", "upper"))]


def build_prediction_columns(query: PredictionQuery) -> list[ResultColumn]:
    columns = [*build_time_columns(query), *_build_value_columns(query)]
    if query.may_be_null:
        columns.append(ResultColumn("probability_defined", "DOUBLE", is_optional=True))
    return [*columns, *_build_window_columns(query)]


def build_label_columns(query: PredictionQuery) -> list[ResultColumn]:
    columns = [
        *build_time_columns(query),
        ResultColumn("label", _get_prediction_type(query)),
        ResultColumn("known_at", "TIMESTAMP"),
    ]
    if len(query.anchors) > 1:
        columns.append(ResultColumn("anchor", "TIMESTAMP"))
    return [*columns, *_build_window_columns(query)]


def build_context_columns(query: PredictionQuery) -> list[ResultColumn]:
    return [
        ResultColumn("tier", "INTEGER"),
        *build_text_columns("source_table", "source_key", "source_column", "value"),
        ResultColumn("source_time", "TIMESTAMP"),
        *build_time_columns(query),
    ]


def build_evaluation_columns(query: PredictionQuery) -> list[ResultColumn]:
    return [
        ResultColumn("anchor", "TIMESTAMP"),
        *build_text_columns("method", "metric"),
        ResultColumn("value", "DOUBLE"),
        ResultColumn("rows", "BIGINT"),
        *_build_step_columns(query),
    ]


def build_backtest_columns(query: PredictionQuery) -> list[ResultColumn]:
    actual_type = "BOOLEAN" if query.task_type is TaskType.RANKING else _get_prediction_type(query)
    return [
        *build_time_columns(query),
        *_build_value_columns(query),
        ResultColumn("actual", actual_type),
        *([ResultColumn("event_time", "TIMESTAMP")] if query.task_type is TaskType.SURVIVAL else []),
        ResultColumn("anchor", "TIMESTAMP"),
        *_build_window_columns(query),
    ]


def build_explanation_columns(query: PredictionQuery) -> list[ResultColumn]:
    """The columns of an attribution, then those of the prediction that it explains."""
    return [
        *build_text_columns("source_table", "source_column", "description", "value"),
        ResultColumn("effect", "DOUBLE"),
        *(column for column in build_prediction_columns(query) if column.name in _EXPLAINED_COLUMNS),
        ResultColumn("baseline", _get_numeric_type(query)),
        *build_text_columns("reason", "typical_value"),
        *_build_window_columns(query),
    ]
