"""Detects predictions that were saved in the database, from table and column names."""

import re
from collections.abc import Iterator

from duckrt.leakage.findings import LeakFinding
from duckrt.leakage.name_heuristics import is_event_table
from duckrt.schema.model import Column, Schema, Table
from duckrt.schema.naming import split_identifier
from duckrt.schema.types import DATETIME_FAMILIES

# The result columns of duckrt's functions.
_RESULT_COLUMN_SETS = (
    {"as_of", "prediction", "probability", "probabilities", "probability_defined"},
    {"as_of", "median"},
    {"as_of", "embedding"},
    {"source_column", "effect"},
    {"source_column", "tier"},
)
MIN_RESULT_COLUMN_MATCHES = 2  # within one set
MAX_SCORE_TABLE_COLUMNS = 8

_PREDICTION_PATTERN = (
    r"\b(predict(ed|ions?)|preds?|propensity|yhat|churn (scores?|risk|prob\w*)|(p|prob\w*)( of)? churn)\b"
)
_SCORE_PATTERN = r"\b(scored|scoring|probability|proba?)\b"
_REASON = "contains saved predictions"


def _matches_pattern(pattern: str, name: str) -> bool:
    return re.search(pattern, " ".join(split_identifier(name))) is not None


def _has_score_name(column: Column) -> bool:
    return _matches_pattern(f"{_PREDICTION_PATTERN}|{_SCORE_PATTERN}", column.name)


def _is_result_table(table: Table) -> bool:
    names = {column.name.lower() for column in table.columns}
    return any(len(names & result_names) >= MIN_RESULT_COLUMN_MATCHES for result_names in _RESULT_COLUMN_SETS)


def _is_score_table(schema: Schema, table: Table) -> bool:
    if len(table.columns) > MAX_SCORE_TABLE_COLUMNS:
        return False
    score_columns = [column for column in table.columns if _has_score_name(column)]
    has_scoring_date = any(column.family in DATETIME_FAMILIES for column in score_columns)
    if has_scoring_date or _matches_pattern(_PREDICTION_PATTERN, table.name):
        return True
    # A column named just "score" may be a rating, so it is evidence neither way.
    return bool(score_columns) and all(
        column in score_columns or column.name.lower() == "score" or column.family in DATETIME_FAMILIES
        for column in schema.get_value_columns(table)
    )


def find_saved_predictions(schema: Schema, table: Table) -> Iterator[LeakFinding]:
    if _is_result_table(table) or _is_score_table(schema, table):
        yield LeakFinding(table, None, _REASON)
    # A prediction in an event's row was made at the time of that event.
    if is_event_table(schema, table):
        return
    for column in table.columns:
        if _matches_pattern(_PREDICTION_PATTERN, column.name):
            yield LeakFinding(table, column, _REASON)
