"""Selects the views that may call duckrt, so that they are bound before inference considers them as inputs.

The selection is a heuristic that avoids binding every view. `runtime.reentry` decides whether a view makes a call, and
also detects any view that is missed here, once a call is about to read it.
"""

import re

from duckrt.common import sql_parser

TablePath = tuple[str, ...]  # the catalog, one or more nested schemas, and the table

_FUNCTION_CALL_PATTERN = re.compile(r'(\w+)"?\(')
_DYNAMIC_SQL_FUNCTIONS = ("query", "query_table")


def has_opaque_call(sql: str) -> bool:
    """Whether `sql` calls a macro or runs dynamic SQL, either of which can expand to any query."""
    function_names = _FUNCTION_CALL_PATTERN.findall(sql.lower())
    return any(name in _DYNAMIC_SQL_FUNCTIONS or name not in sql_parser.get_builtin_names() for name in function_names)


def find_opaque_views(definitions: dict[TablePath, str]) -> set[TablePath]:
    """Return the views that have an opaque call, or that name such a view. `definitions` has each view's SQL."""
    frontier = {path for path, sql in definitions.items() if has_opaque_call(sql)}
    opaque_views: set[TablePath] = set()
    while frontier:
        opaque_views |= frontier
        view_names = "|".join(re.escape(path[-1].replace('"', '""')) for path in frontier)
        pattern = re.compile(rf"(?<!\w)({view_names})(?!\w)", re.IGNORECASE)
        frontier = {path for path, sql in definitions.items() if path not in opaque_views and pattern.search(sql)}
    return opaque_views
