"""Splits one rt_predict call into a fit, and parts that together predict each query row once."""

import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.common.sql_text import join_with_commas, quote_identifier
from duckrt.planner.transfer_sql import get_key_columns
from duckrt.runtime.service import Service

MODEL_VIEW = "_rt_model"
_LEADING_FROM_OR_TRAILING_SEMICOLON = re.compile(r"^\s*FROM\s+|[\s;]+$", re.IGNORECASE)


def _build_call_sql(function_name: str, arguments: dict[str, Any]) -> str:
    """Pass each argument as the prepared-statement parameter of the same name."""
    named = [f"{quote_identifier(name)} := ${name}" for name in arguments if name not in ("table", "column")]
    return f"FROM {function_name}({join_with_commas(['$table', '$column', *named])})"


@dataclass(frozen=True)
class PartitionedCall:
    arguments: dict[str, Any]  # evaluated once, so that current_date is the same in every part
    row_filter_sql: str
    partition_key_sql: str
    fits_depend_on_rows: bool

    @classmethod
    def parse(cls, text: str, con: DuckDBPyConnection, service: Service) -> "PartitionedCall":
        node = sql_parser.parse_expression(_LEADING_FROM_OR_TRAILING_SEMICOLON.sub("", text), "The call")
        if node.get("function_name") != "rt_predict":
            raise DuckrtError("The call must be one rt_predict(...), with nothing around it.")
        planned = service.plan_call(f"FROM {sql_parser.format_expression(node)}", con)
        query = planned.plan.query
        assert query
        if query.new_rows:
            raise DuckrtError("`new_rows` cannot be split into parts. Predict them in a plain rt_predict call.")
        # Each part sets `rows`, which would override these query types' default selection of rows.
        if planned.plan.fits_depend_on_rows and not query.row_filter:
            is_column = query.target_table.find_column(query.target_name)
            example = f"{quote_identifier(query.target_name)} IS NULL" if is_column else "..."
            raise DuckrtError(f"To split this call, select the rows to predict, like rows := '{example}'.")
        key_sql = join_with_commas(quote_identifier(column.name) for column in get_key_columns(query))
        return cls(planned.arguments, query.row_filter or "true", key_sql or "0", planned.plan.fits_depend_on_rows)

    def fit(self, con: DuckDBPyConnection) -> pa.Table | None:
        """Return the result of rt_fit, or None if the call has its own `fitted` model."""
        if "fitted" in self.arguments:
            return None
        prediction_only = ("assume",) if self.fits_depend_on_rows else ("assume", "rows")
        arguments = {name: value for name, value in self.arguments.items() if name not in prediction_only}
        return con.sql(_build_call_sql("rt_fit", arguments), params=arguments).to_arrow_table()

    def write_part(
        self, con: DuckDBPyConnection, model: pa.Table | None, part_index: int, part_count: int, path: str
    ) -> int:
        """Write one part's predictions to the Parquet file `path`, and return their row count."""
        row_filter = f"({self.row_filter_sql}) AND hash({self.partition_key_sql}) % {part_count} = {part_index}"
        arguments = self.arguments | {"rows": row_filter}
        if model is not None:
            con.register(MODEL_VIEW, model)
            arguments["fitted"] = MODEL_VIEW
        copy_sql = f"COPY ({_build_call_sql('rt_predict', arguments)}) TO $path (FORMAT parquet)"
        return con.execute(copy_sql, arguments | {"path": path}).fetchall()[0][0]
