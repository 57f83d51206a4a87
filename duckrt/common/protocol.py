"""The codes and types that the caller's SELECT and the runtime exchange."""

from collections.abc import Sequence
from typing import TypeVar

import pyarrow as pa

# `_rt_wait` returns the result's row count, or one of these statuses.
WORKING = -1
FAILED = -2
SUPPLIED = -3  # the call will request no more rows
REQUEST = -4  # this and every lower status encode a row request

# `_rt_open` returns this instead of an id if DuckDB evaluates the call once for each row of an outer query.
CORRELATED = -1

# The column index at which `_rt_varchar` returns the error message of a failed call.
ERROR_COLUMN = -1

# The column index at which `_rt_bigint` returns 0, and records that the statement reads the optional result columns.
OPTIONAL_COLUMNS_MARKER = -2

# Every value is transferred as one of these wire types.
ARROW_TYPES = {"BIGINT": pa.int64(), "DOUBLE": pa.float64(), "VARCHAR": pa.string()}

# The row number that joins a result row back to the caller's row.
SOURCE_ROW = "source_row"

RequestT = TypeVar("RequestT")


def encode_request_status(requests: Sequence[RequestT], request: RequestT, parameter_count: int) -> int:
    """Encode the index of `request` in `requests`, and its number of keys or periods, as one status."""
    return REQUEST - requests.index(request) - len(requests) * parameter_count
