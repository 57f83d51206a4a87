"""The default title of a report: the prediction query in words."""

import re

from duckrt.attribution.names import format_column_noun, format_row_noun, format_rows_noun
from duckrt.tasks.query import PredictionQuery, TaskType

_AGGREGATE_PATTERN = re.compile(
    r"(?P<function>\w+)\s*\(\s*\w+\.(?P<column>\*|\w+)\s*\)\s*(?P<comparison>=\s*0|>\s*0|>=\s*1)?"
)
_STATISTIC_NAMES = {"sum": "Total", "avg": "Average", "min": "Lowest", "max": "Highest", "list": "Likeliest"}
_DATE_STATISTIC_NAMES = {"min": "First", "max": "Last"}


def build_default_title(query: PredictionQuery) -> str:
    """A target with a filter or with several aggregates gets a general title."""
    table = query.target_table
    row = format_row_noun(table)
    if query.task_type is TaskType.SURVIVAL:
        return f"Time until the event, for each {row}"
    if query.forecast is None or query.horizon is None:
        column = table.find_column(query.target_text.strip().strip('"'))
        return f"Predicted {format_column_noun(column) if column else 'outcome'} of each {row}"
    horizon = query.horizon.text
    period = (
        f"each of the next {query.steps} periods of {horizon}"
        if query.steps
        else f"the next {horizon.removeprefix('1 ')}"
    )
    general_title = f"Forecast for each {row} in {period}"
    match = _AGGREGATE_PATTERN.fullmatch(query.target_text.strip())
    if match is None:
        return general_title
    event_table = query.aggregated_tables[0]
    events = format_rows_noun(event_table)
    function = match["function"].lower()
    if function == "count" and match["column"] == "*":
        if not match["comparison"]:
            return f"Number of {events} for each {row} in {period}"
        quantifier = "no " if match["comparison"].startswith("=") else ""
        return f"Which {format_rows_noun(table)} will have {quantifier}{events} in {period}?"
    column = event_table.find_column(match["column"])
    statistic = (_DATE_STATISTIC_NAMES if query.predicts_time else _STATISTIC_NAMES).get(function)
    if match["comparison"] or column is None or statistic is None:
        return general_title
    return f"{statistic} {format_column_noun(column)} of {events} for each {row} in {period}"
