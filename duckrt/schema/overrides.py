"""Applies the `exclude`, `include`, `keys`, `links`, `times` and `versions` arguments to a schema."""

from duckrt.common.errors import DuckrtError
from duckrt.schema.availability_options import apply_availability_entries
from duckrt.schema.date_links import is_named_like_date_dimension, keep_link_despite_exclusion
from duckrt.schema.model import GIVEN, IN_EXCLUDE, Column, Link, Provenance, RoleExclusions, Table
from duckrt.schema.references import parse_link, parse_qualified_name, parse_reference, split_negation
from duckrt.schema.table_scope import TableScope
from duckrt.schema.types import ENCODED_TIME_FAMILIES, TIME_COLUMN_FAMILIES
from duckrt.schema.versions import mark_versioned


def apply_overrides(scope: TableScope) -> RoleExclusions:
    """Apply `scope.options` to `scope.schema`, and return the columns that inference must not assign to each role."""
    exclusions = RoleExclusions()
    _apply_exclude(scope)
    _apply_include(scope)
    _apply_keys(scope, exclusions)
    _apply_links(scope, exclusions)
    _apply_times(scope, exclusions)
    _apply_versions(scope, exclusions)
    apply_availability_entries(scope, exclusions)
    return exclusions


def _find_whole_table(scope: TableScope, text: str) -> Table | None:
    """Return the table that `text` names. If `a.b` could be either a table or a column, it is the column."""
    name = parse_qualified_name(text)
    qualifier_table = scope.schema.find_table(name[-2]) if len(name) > 1 else None
    if (qualifier_table and qualifier_table.find_column(name[-1])) or scope.find_nested_column(name):
        return None
    return scope.schema.find_table(name[-1])


def _resolve_columns(scope: TableScope, text: str, argument: str) -> tuple[Column, ...]:
    """Return the columns that an entry of `include` or `exclude` names, or none if its table is out of scope."""
    name = parse_qualified_name(text)
    if len(name) == 1 and "(" not in text:
        if argument not in scope.options.defaults:
            scope.require_table(name)
        return ()
    resolved = scope.resolve_reference(parse_reference(text, argument), argument)
    return resolved[1] if resolved else ()


def _apply_exclude(scope: TableScope) -> None:
    schema = scope.schema
    required_names = {name[-1].lower() for name in scope.query_table_names}
    for text in scope.options.exclude:
        table = _find_whole_table(scope, text)
        if table is None:
            for column in _resolve_columns(scope, text, "exclude"):
                column.exclusion = IN_EXCLUDE
        elif table.name.lower() not in required_names:
            if scope.options.infer and is_named_like_date_dimension(table):
                table.exclusion = IN_EXCLUDE  # removed once its dates have been read
            else:
                schema.remove_table(table)
        elif "exclude" not in scope.options.defaults:
            raise DuckrtError(f"exclude has '{text}', which the prediction query needs. Remove it from there.")
    schema.links = [link for link in schema.links if keep_link_despite_exclusion(link, scope.options.infer)]


def _apply_include(scope: TableScope) -> None:
    options = scope.options
    are_both_explicit = not {"exclude", "include"} & options.defaults
    for text in options.include:
        if are_both_explicit and text.lower() in map(str.lower, options.exclude):
            raise DuckrtError(f"'{text}' is in both include and exclude. Remove it from one.")
        table = _find_whole_table(scope, text)
        if table:
            table.force_included = True
        for column in table.columns if table else _resolve_columns(scope, text, "include"):
            column.force_included = True


def _resolve_entries(
    scope: TableScope, entries: tuple[str, ...], argument: str
) -> list[tuple[bool, Table, tuple[Column, ...]]]:
    """Return (is_negated, table, columns) for each of `entries` whose table is in scope."""
    resolved_entries = []
    for is_negated, text in map(split_negation, entries):
        if resolved := scope.resolve_reference(parse_reference(text, argument), argument):
            resolved_entries.append((is_negated, *resolved))
    return resolved_entries


def _apply_keys(scope: TableScope, exclusions: RoleExclusions) -> None:
    for is_negated, table, columns in _resolve_entries(scope, scope.options.keys, "keys"):
        if is_negated:
            exclusions.keys.update(columns)
            if table.key_columns == columns:
                table.key_columns = ()
                table.key_provenance = None
        else:
            table.key_columns = columns
            table.key_provenance = GIVEN


def _apply_links(scope: TableScope, exclusions: RoleExclusions) -> None:
    schema = scope.schema
    for is_negated, text in map(split_negation, scope.options.links):
        child_reference, parent_reference = parse_link(text)
        if parent_reference is None and not is_negated:
            raise DuckrtError(f"links has '{text}', with no parent. Write it like '{text} -> customers.id'.")
        resolved_child = scope.resolve_reference(child_reference, "links")
        resolved_parent = scope.resolve_reference(parent_reference, "links") if parent_reference else None
        if resolved_child is None:
            continue
        child, columns = resolved_child
        schema.links = [link for link in schema.links if link.columns != columns]
        exclusions.links.update(columns)
        if is_negated or resolved_parent is None:
            continue
        parent, parent_columns = resolved_parent
        link = Link(child, columns, parent, parent_columns, GIVEN)
        if not keep_link_despite_exclusion(link, scope.options.infer):
            continue
        schema.links.append(link)
        if not parent.key_columns:
            parent.key_columns = parent_columns
            parent.key_provenance = Provenance("given", "a link points at it")


def _apply_times(scope: TableScope, exclusions: RoleExclusions) -> None:
    for is_negated, table, columns in _resolve_entries(scope, scope.options.times, "times"):
        column = columns[0]
        if is_negated:
            exclusions.times.update(columns)
            if table.time_column in columns:
                table.time_column = None
                table.time_provenance = None
                table.time_parts = ()
        elif len(columns) > 1 and (
            len(columns) > 3 or any(part.family not in ENCODED_TIME_FAMILIES for part in columns)
        ):
            raise DuckrtError(
                f"times has '{table.format_columns(*columns)}'. A table has one time column, "
                f"or a period in two or three, like '{table.name}.(year, month)'."
            )
        elif column.family not in TIME_COLUMN_FAMILIES:
            raise DuckrtError(
                f"'{table.format_columns(column)}' is {column.type}, so it cannot be a time column. "
                "Convert it to a DATE or TIMESTAMP in a view."
            )
        else:
            table.time_column = column
            table.time_provenance = GIVEN
            table.time_parts = columns if len(columns) > 1 else ()


def _apply_versions(scope: TableScope, exclusions: RoleExclusions) -> None:
    for is_negated, table, columns in _resolve_entries(scope, scope.options.versions, "versions"):
        if is_negated:
            exclusions.times.update(columns)
        elif len(columns) != 2 or any(column.family not in TIME_COLUMN_FAMILIES for column in columns):
            raise DuckrtError(
                f"versions has '{table.format_columns(*columns)}'. Name two dates or times, "
                f"like '{table.name}.(valid_from, valid_to)'."
            )
        elif table.time_column not in (None, columns[0]):
            raise DuckrtError(
                f"The time column of a versioned table must be the start of its validity, '{columns[0].name}'. "
                f"Remove '{table.name}' from times or versions."
            )
        else:
            mark_versioned(table, columns, GIVEN)
