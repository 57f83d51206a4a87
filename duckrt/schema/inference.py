"""The order of the schema inference passes.

What is neither declared nor given is proposed from names and types during planning, then verified against the rows.
A pass that reads and changes only one table at a time is a parallel map.
"""

from collections.abc import Callable

from duckrt.common.parallel import map_parallel
from duckrt.schema.date_dimensions import DateDimension, rebuild_lookup, remove_redundant_date_links, resolve_date_keys
from duckrt.schema.date_links import propose_date_links
from duckrt.schema.duplicate_rows import remove_duplicate_rows, remove_stored_duplicates
from duckrt.schema.duplicate_tables import exclude_duplicate_tables
from duckrt.schema.keys import propose_keys, verify_key
from duckrt.schema.link_candidates import propose_links
from duckrt.schema.link_verification import verify_links
from duckrt.schema.model import Column, Link, RoleExclusions, Schema, Table
from duckrt.schema.raw_tables import RawTables
from duckrt.schema.text_columns import check_stored_numbers, detect_text_numbers
from duckrt.schema.time_checks import (
    check_encoded_values,
    check_given_time,
    check_unreadable_columns,
    check_untimed_table,
)
from duckrt.schema.time_columns import (
    is_time_inferred,
    mark_excluded_time_candidates,
    propose_time_column,
    set_inferred_time_column,
)
from duckrt.schema.time_detection import (
    UndecodedColumns,
    detect_time_encodings,
    discard_unused_parts,
    propose_time_parts,
    rule_out_derived_times,
)
from duckrt.schema.time_fallbacks import exclude_bulk_load_stamps, select_year_column
from duckrt.schema.time_repairs import repair_dates
from duckrt.schema.time_selection import select_time_columns
from duckrt.schema.versions import (
    check_validity_intervals,
    infer_entity_key,
    link_snapshot_to_source,
    propose_validity_columns,
    redirect_links_to_entity,
)


def propose_schema(schema: Schema, target_table: Table | None, exclusions: RoleExclusions, infer: bool) -> None:
    """Add proposals from names and types alone. If `infer` is false, only the given versioned tables are set up."""
    if infer:
        for table in schema.tables:
            propose_validity_columns(table, exclusions)
            mark_excluded_time_candidates(schema, table)
            propose_time_column(table, exclusions)
        propose_keys(schema, exclusions)
    versioned_tables = [table for table in schema.tables if table.validity_columns]
    for table in versioned_tables:
        infer_entity_key(schema, table)
        if infer and table is not target_table:
            link_snapshot_to_source(schema, table)
    if infer:
        propose_links(schema, target_table, exclusions)
        propose_date_links(schema, exclusions)
        for table in schema.tables:  # again, now that it is known which tables have parents
            mark_excluded_time_candidates(schema, table)
    for table in versioned_tables:
        redirect_links_to_entity(schema, table)


def list_physical_tables(schema: Schema) -> list[Table]:
    """Return the tables that have rows of their own, so not the derived entities."""
    return [table for table in schema.tables if not table.derived_from]


def _decode_times(
    schema: Schema, raw_tables: RawTables, undecoded: UndecodedColumns, exclusions: RoleExclusions, infer: bool
) -> dict[Link, DateDimension]:
    """Set the encodings and sentinels of all columns. This precedes every pass that reads only the visible rows."""

    def detect_encodings(table: Table) -> None:
        detect_time_encodings(table, raw_tables, undecoded, infer)
        if infer and is_time_inferred(table):
            propose_time_parts(table, raw_tables, exclusions)

    def check_dates(table: Table) -> None:
        check_given_time(table, raw_tables, undecoded)
        repair_dates(table, raw_tables)

    map_parallel(detect_encodings, list_physical_tables(schema))
    date_links = resolve_date_keys(schema, raw_tables, undecoded, infer)
    map_parallel(check_dates, list_physical_tables(schema))
    return date_links


def verify_given_schema(schema: Schema, raw_tables: RawTables, exclusions: RoleExclusions) -> None:
    """The counterpart of `verify_schema` for infer := false, which only determines how values are read."""
    undecoded = UndecodedColumns()
    _decode_times(schema, raw_tables, undecoded, exclusions, infer=False)

    def verify_table(table: Table) -> None:
        discard_unused_parts(table)
        if table.key_columns:
            remove_duplicate_rows(schema, table, raw_tables)
        check_unreadable_columns(schema, table, undecoded, exclusions)
        detect_text_numbers(schema, table, raw_tables)

    map_parallel(verify_table, list_physical_tables(schema))


def verify_schema(
    schema: Schema,
    raw_tables: RawTables,
    required_tables: set[Table],
    exclusions: RoleExclusions,
    has_cutoff: Callable[[], bool],
) -> list[Link]:
    """Verify the proposals against the rows. Returns the rejected links whose names matched exactly.

    This raises no DuckrtError. Errors are stored in `Table.error_message`, so that rt_schema() can show them.
    `has_cutoff` is called once time columns are selected, and returns whether any row could be in the query's future.
    """
    undecoded = UndecodedColumns()
    date_links = _decode_times(schema, raw_tables, undecoded, exclusions, infer=True)

    def verify_rows(table: Table) -> set[Column]:
        derived_columns = rule_out_derived_times(table, raw_tables, exclusions)
        propose_time_column(table, exclusions)
        remove_duplicate_rows(schema, table, raw_tables)
        if not table.key_columns and table is not raw_tables.source_table:
            verify_key(table, raw_tables)
        return derived_columns

    derived_times = set().union(*map_parallel(verify_rows, list_physical_tables(schema)))
    exclude_duplicate_tables(schema, raw_tables, required_tables)
    rejected_links = verify_links(schema, raw_tables, required_tables)
    for table in list_physical_tables(schema):
        exclude_bulk_load_stamps(schema, table, raw_tables, exclusions)
    select_time_columns(schema, raw_tables, exclusions)
    _date_dimensions_by_own_date(date_links)
    for table in list_physical_tables(schema):
        discard_unused_parts(table)
        select_year_column(schema, table, raw_tables, exclusions)
    for table in list_physical_tables(schema):
        check_unreadable_columns(schema, table, undecoded, exclusions)
        if has_cutoff() or table is raw_tables.source_table:
            check_untimed_table(schema, table, raw_tables, undecoded, exclusions)
    map_parallel(lambda table: detect_text_numbers(schema, table, raw_tables), list_physical_tables(schema))
    if required_tables:  # rt_schema() shows all links
        remove_redundant_date_links(schema, date_links, derived_times, raw_tables, required_tables)
    return rejected_links


def _date_dimensions_by_own_date(date_links: dict[Link, DateDimension]) -> None:
    """A date dimension's other dates, such as the same day last year, do not make its time ambiguous."""
    for dimension in date_links.values():
        if dimension.table.time_column is None and is_time_inferred(dimension.table):
            set_inferred_time_column(dimension.table, dimension.date_column)
            dimension.table.error_message = ""


def check_time_columns(schema: Schema, raw_tables: RawTables) -> None:
    """Set `Table.error_message` where time columns, whether given or inferred, contain inconsistent values."""

    def check_table(table: Table) -> None:
        check_encoded_values(schema, table, raw_tables)
        check_validity_intervals(table, raw_tables)

    map_parallel(check_table, list_physical_tables(schema))


def restore_date_lookup(table: Table, key_column: Column, raw_tables: RawTables) -> bool:
    """Read the date dimension `table` for a stored model's date keys. Returns whether it still is one."""
    detect_time_encodings(table, raw_tables, UndecodedColumns(), infer=True)
    propose_time_parts(table, raw_tables, RoleExclusions())
    return rebuild_lookup(table, key_column, raw_tables)


def verify_stored_schema(schema: Schema, raw_tables: RawTables, partial_tables: frozenset[Table]) -> None:
    """Check the rows against a stored model's schema, whose encodings and formats are kept."""

    def verify_table(table: Table) -> None:
        repair_dates(table, raw_tables, is_stored=True)
        remove_stored_duplicates(table, raw_tables, is_partial=table in partial_tables)
        check_stored_numbers(table, raw_tables)

    map_parallel(verify_table, list_physical_tables(schema))
    check_time_columns(schema, raw_tables)
