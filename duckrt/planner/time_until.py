"""Parses a time_until() target into the forecast aggregate that reads the same events."""

from duckrt.common.errors import DuckrtError
from duckrt.common.sql_parser import ExpressionNode, format_expression
from duckrt.planner.arguments import Arguments
from duckrt.schema.model import Schema, Table
from duckrt.schema.types import TIME_COLUMN_FAMILIES
from duckrt.tasks.expressions import iter_nodes
from duckrt.tasks.query import TaskType

FUNCTION_NAME = "time_until"
DEFAULT_STEP_COUNT = 12
_EXAMPLES = "time_until(subscriptions.ended_at) or time_until(failures.*)"


def is_time_until(node: ExpressionNode) -> bool:
    return node["class"] == "FUNCTION" and node["function_name"].lower() == FUNCTION_NAME


def rewrite_time_until(target: ExpressionNode) -> ExpressionNode:
    """Replace time_until(t.column) with happens(t.column), and time_until(t.*) with count(t.*)."""
    if any(is_time_until(node) for node in iter_nodes(target) if node is not target):
        raise DuckrtError(
            "time_until() must be the whole target. For the probability of an event by some time, "
            "select a step of its result, or forecast happens(table.column) or count(table.*) > 0."
        )
    if not is_time_until(target):
        return target
    classes = [argument["expression"]["class"] for argument in target["arguments"]]
    if classes not in (["STAR"], ["COLUMN_REF"]) or target["distinct"] or target["order_bys"]["orders"]:
        raise DuckrtError(f"{format_expression(target)} needs one date column or one table, like {_EXAMPLES}.")
    name = "count" if classes == ["STAR"] else "happens"
    return {**target, "function_name": name, "qualified_name": {"path": [name]}}


def check_time_until(arguments: Arguments, target: ExpressionNode, table: Table, schema: Schema) -> None:
    """Raise an error if `kind` or the event column of the time_until() call `target` is invalid."""
    if arguments.is_explicit("kind") and arguments.get_choice("kind") != TaskType.SURVIVAL:
        raise DuckrtError(f"The kind of time_until() is '{TaskType.SURVIVAL}'. Remove `kind`.")
    if names := target["arguments"][0]["expression"].get("column_names"):
        event_table = schema.get_table(names[0]) if len(names) > 1 else table
        if len(names) == 1 and not table.find_column(names[0]) and schema.find_table(names[0]):
            raise DuckrtError(f"'{names[0]}' is a table. Write time_until({names[0]}.*).")
        column = event_table.get_column(names[-1])
        if column.family not in TIME_COLUMN_FAMILIES:
            raise DuckrtError(
                f"'{event_table.format_columns(column)}' is {column.type}. time_until() needs a DATE or TIMESTAMP "
                f"column or a table, like {_EXAMPLES}."
            )
