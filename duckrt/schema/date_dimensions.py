"""Date dimensions of star schemas: tables with one row for each day or period, whose key dates the rows of facts.

A fact's date key is decoded like any other encoded time, so that a fact with several of them is dated by one.
"""

from dataclasses import dataclass

from duckrt.common.sql_text import join_with_commas
from duckrt.common.timestamps import MICROS_PER_DAY
from duckrt.schema.date_links import is_named_like_date_dimension
from duckrt.schema.link_matching import MIN_CONTAINMENT, MIN_KEY_QUANTILE, measure_overlap
from duckrt.schema.model import IN_EXCLUDE, Column, Link, MatchLevel, Schema, Table
from duckrt.schema.raw_tables import RawTables, build_created_at_sql, build_decoded_sql
from duckrt.schema.time_columns import is_time_inferred
from duckrt.schema.time_detection import UndecodedColumns
from duckrt.schema.time_encodings import (
    EncodingKind,
    TimeEncoding,
    TimeGrain,
    build_lookup_key_sql,
    get_dimension_lookup_name,
)
from duckrt.schema.time_repairs import repair_dates
from duckrt.schema.time_roles import (
    TimeColumnRole,
    TimeNameLevel,
    classify_time_column,
    get_time_name_level,
    has_id_marker,
)
from duckrt.schema.types import DATETIME_FAMILIES, ENCODED_TIME_FAMILIES, TypeFamily, get_type_family

MIN_DATED_FRACTION = 0.7  # of a dimension's rows; the others are members such as "unknown"
MIN_UNNAMED_DENSITY = 0.7  # of the periods in its range; business days are enough
MIN_UNNAMED_ROW_COUNT = 12
MIN_DATE_KEY_CONTAINMENT = 0.5
MIN_WEAK_KEY_DISTINCT_COUNT = 61  # small integers, such as minutes, are valid surrogate keys by chance

_DAYS_BY_GRAIN = {TimeGrain.WEEK: 7, TimeGrain.MONTH: 30.4, TimeGrain.QUARTER: 91.3, TimeGrain.YEAR: 365.2}
_MAX_SPACING_ERROR = 0.1
# The roles that a dimension's date can have, in order of preference. A period's rows are known at its end.
_NEUTRAL_ROLES = (TimeColumnRole.GENERIC, TimeColumnRole.OTHER)
_DATE_COLUMN_ROLES = (
    TimeColumnRole.OWN_EVENT,
    *_NEUTRAL_ROLES,
    TimeColumnRole.END,
    TimeColumnRole.START,
    TimeColumnRole.FIRST,
)
# An attribute that one of these determines says nothing that the date does not.
_CALENDAR_PARTS = ("last_day(time)", "dayofweek(time)", "day(time)", "(year(time), week(time))", "yearweek(time)")


@dataclass(frozen=True)
class DateDimension:
    table: Table
    key_column: Column
    date_column: Column
    grain: TimeGrain
    start_sql: str  # the first microsecond of the period of the row `t`


def resolve_date_keys(
    schema: Schema, raw_tables: RawTables, undecoded: UndecodedColumns, infer: bool
) -> dict[Link, DateDimension]:
    """Set the encoding of each column that references a date dimension, and return those links."""
    raw_tables = raw_tables.without_cutoff()  # rows cannot be dated yet
    dimensions: dict[Column, DateDimension | None] = {}
    date_links: dict[Link, DateDimension] = {}
    for link in list(schema.links):
        if len(link.columns) > 1 or link.child is link.parent or link.parent.derived_from or link.is_list:
            continue
        (column,) = link.columns
        (key_column,) = link.parent_columns
        is_given = column is link.child.time_column and not is_time_inferred(link.child)
        if not (infer or is_given) or any(other.columns == link.columns for other in date_links):
            continue
        is_named = is_named_like_date_dimension(link.parent)
        if not is_named and not _may_be_unnamed_dimension(schema, link, is_given, raw_tables):
            continue
        if key_column not in dimensions:
            dimensions[key_column] = _find_dimension(link.parent, key_column, is_named or is_given, raw_tables)
        dimension = dimensions[key_column]
        if dimension and _verify_date_link(link, is_given, raw_tables, undecoded):
            date_links[link] = dimension
            _set_key_encoding(column, dimension, raw_tables)
        elif link.is_date_proposal:
            schema.links.remove(link)
    date_keys = {link.columns for link in date_links}
    schema.links = [link for link in schema.links if link in date_links or link.columns not in date_keys]
    # What `exclude` lists was kept only for the lookups.
    schema.links = [link for link in schema.links if not (link.is_date_proposal and link.columns[0].exclusion)]
    for table in [table for table in schema.tables if table.exclusion == IN_EXCLUDE]:
        schema.remove_table(table)
    return {link: dimension for link, dimension in date_links.items() if link in schema.links}


def _may_be_unnamed_dimension(schema: Schema, link: Link, is_given: bool, raw_tables: RawTables) -> bool:
    """An entity can have one row for each day by chance, so its link counts only for a child with no date."""
    has_own_date = any(
        column.family in DATETIME_FAMILIES
        and column not in link.columns
        and classify_time_column(link.child, column) <= TimeColumnRole.END
        for column in link.child.columns
    )
    is_entity = link.parent is raw_tables.source_table or bool(schema.get_links_from(link.parent))
    return is_given or not (has_own_date or is_entity)


def rebuild_lookup(table: Table, key_column: Column, raw_tables: RawTables) -> bool:
    """Create the lookup table that a stored model's date keys read. Returns whether `table` is still a dimension."""
    dimension = _find_dimension(table, key_column, is_named=True, raw_tables=raw_tables)
    if dimension:
        _create_lookup(dimension, raw_tables)
    return dimension is not None


def remove_redundant_date_links(
    schema: Schema,
    date_links: dict[Link, DateDimension],
    derived_keys: set[Column],
    raw_tables: RawTables,
    required_tables: set[Table],
) -> None:
    """Keep only the links that reach more than a date, from the key that dates the row or from `derived_keys`.

    Any other key is a date that is hidden until it has passed, which a link would reveal.
    """
    for dimension in dict.fromkeys(date_links.values()):
        if dimension.table in required_tables or dimension.table.force_included:
            continue
        is_informative = _has_informative_column(dimension, raw_tables)
        schema.links = [
            link
            for link in schema.links
            if date_links.get(link) is not dimension
            or (is_informative and link.columns[0] in {link.child.time_column, *derived_keys})
        ]


def _find_dimension(table: Table, key_column: Column, is_named: bool, raw_tables: RawTables) -> DateDimension | None:
    """Return `table` as a date dimension if one of its dates is unique and denotes a whole day or period."""
    ranks = {
        column: _DATE_COLUMN_ROLES.index(role)
        for column in table.columns
        if column.family in DATETIME_FAMILIES and table.has_values(column)
        if (role := classify_time_column(table, column))
        in (_DATE_COLUMN_ROLES if is_named else (TimeColumnRole.OWN_EVENT, *_NEUTRAL_ROLES))
    }
    if ranks:
        repair_dates(table, raw_tables)  # the unknown member often has a sentinel date

    def rank_column(column: Column) -> tuple[bool, bool, int]:
        # Surrogate keys can have the size of serial dates, but are not valid digits of dates by chance.
        kind = column.time_encoding.kind if column.time_encoding else None
        return kind in (EncodingKind.SERIAL, EncodingKind.EPOCH), column is not key_column, ranks[column]

    for column in sorted(ranks, key=rank_column):
        if dimension := _profile_dimension(table, key_column, column, is_named, raw_tables):
            return dimension if is_named or not _has_informative_column(dimension, raw_tables) else None
    return None


def _profile_dimension(
    table: Table, key_column: Column, column: Column, is_named: bool, raw_tables: RawTables
) -> DateDimension | None:
    time_sql = build_created_at_sql(column, "t")
    row_count, key_count, dated_count, distinct_count, span, is_midnight = raw_tables.workspace.fetch_row(f"""
        SELECT count(key), count(DISTINCT key), count(micros), count(DISTINCT micros), max(micros) - min(micros),
               bool_and(micros % {MICROS_PER_DAY} = 0)
        FROM (SELECT {key_column.field} AS key, {time_sql} AS micros FROM {raw_tables.build_all_rows_sql(table)} t)""")
    if key_count < row_count or distinct_count < max(dated_count, MIN_DATED_FRACTION * row_count, 1):
        return None
    spacing_days = span / MICROS_PER_DAY / max(distinct_count - 1, 1)
    grain = TimeGrain.DAY if is_midnight else TimeGrain.INSTANT
    start_sql = time_sql
    if column.time_encoding and column.time_encoding.is_period:
        grain = column.time_encoding.grain
        start_sql = build_decoded_sql(column, "t")
    elif is_midnight and (period := _find_period(table, time_sql, spacing_days, raw_tables)):
        grain = period
        if grain is not TimeGrain.WEEK:
            start_sql = f"epoch_us(date_trunc('{grain}', make_timestamp({time_sql})))"
        elif classify_time_column(table, column) is TimeColumnRole.END:
            start_sql = f"({time_sql} - {(_DAYS_BY_GRAIN[grain] - 1) * MICROS_PER_DAY})"
    is_dense = MIN_UNNAMED_DENSITY * spacing_days <= _DAYS_BY_GRAIN.get(grain, 1)
    if not is_named and not (is_midnight and is_dense and distinct_count >= MIN_UNNAMED_ROW_COUNT):
        return None
    return DateDimension(table, key_column, column, grain, start_sql)


def _find_period(table: Table, time_sql: str, spacing_days: float, raw_tables: RawTables) -> TimeGrain | None:
    """Return the period that each row represents, if the dates are that far apart and equally placed in it."""
    for grain, day_count in _DAYS_BY_GRAIN.items():
        if abs(spacing_days / day_count - 1) <= _MAX_SPACING_ERROR:
            part_sql = "dayofweek(time)" if grain is TimeGrain.WEEK else "if(time = last_day(time), 0, day(time))"
            (position_count,) = raw_tables.workspace.fetch_row(
                f"SELECT count(DISTINCT {part_sql}) "
                f"FROM (SELECT make_timestamp({time_sql}) AS time FROM {raw_tables.build_all_rows_sql(table)} t)"
            )
            return grain if position_count == 1 else None
    return None


def _verify_date_link(link: Link, is_given: bool, raw_tables: RawTables, undecoded: UndecodedColumns) -> bool:
    if link.provenance.source != "inferred":
        return True
    (column,) = link.columns
    overlap = measure_overlap(link, raw_tables)
    if link.match_level == MatchLevel.EXACT:
        return overlap.containment > 0 or not overlap.distinct_count
    level = get_time_name_level(link.child, column)
    if is_given or column.time_encoding or (level >= TimeNameLevel.DATE and has_id_marker(link.child, column)):
        return overlap.containment >= MIN_DATE_KEY_CONTAINMENT
    if overlap.containment < MIN_CONTAINMENT or overlap.distinct_count < MIN_WEAK_KEY_DISTINCT_COUNT:
        return False
    if level >= TimeNameLevel.DATE or (level is TimeNameLevel.TIME and has_id_marker(link.child, column)):
        return True
    if level is TimeNameLevel.TIME or overlap.key_quantile >= MIN_KEY_QUANTILE:
        undecoded.uncertain.add(column)
    return False


def _set_key_encoding(column: Column, dimension: DateDimension, raw_tables: RawTables) -> None:
    if get_type_family(column.type) not in ENCODED_TIME_FAMILIES:
        return
    key_encoding = dimension.key_column.time_encoding
    if key_encoding and key_encoding.kind is EncodingKind.DIGITS and key_encoding.grain is dimension.grain:
        column.set_time_encoding(key_encoding)  # such a key needs no lookup, even if the dimension lacks it
        return
    column.set_time_encoding(
        TimeEncoding(EncodingKind.DIMENSION_KEY, dimension.grain, dimension=_create_lookup(dimension, raw_tables))
    )


def _create_lookup(dimension: DateDimension, raw_tables: RawTables) -> tuple[str, str]:
    """Copy the keys and dates of `dimension`, whose own table may be dropped. Returns `TimeEncoding.dimension`."""
    names = (dimension.table.name, dimension.key_column.name)
    key_sql = build_lookup_key_sql(f"t.{dimension.key_column.field}")
    raw_tables.workspace.create_table(
        get_dimension_lookup_name(names),
        f"SELECT {key_sql} AS date_key, {dimension.start_sql} AS period_start "
        f"FROM {raw_tables.build_all_rows_sql(dimension.table)} t",
    )
    return names


def _has_informative_column(dimension: DateDimension, raw_tables: RawTables) -> bool:
    """Return whether `dimension` has an attribute, such as a holiday flag, that no calendar computation gives."""
    table = dimension.table
    columns = [
        column
        for column in table.columns
        if not column.exclusion
        and column is not dimension.key_column
        and column.family not in (*DATETIME_FAMILIES, TypeFamily.LIST, TypeFamily.OTHER, TypeFamily.UUID)
    ]
    if not columns:
        return False
    tests = []
    for column in columns:
        conditions = [f"count(DISTINCT ({part}, {column.field})) = count(DISTINCT {part})" for part in _CALENDAR_PARTS]
        if column.family is TypeFamily.TEXT:  # a label of the date
            conditions.append(f"count(DISTINCT {column.field}) = count(*)")
        elif column.family is TypeFamily.INTEGER:  # a count of days
            conditions.append(f"bool_and({column.field} = dayofyear(time))")
            conditions.append(f"count(DISTINCT {column.field} - epoch_us(time) // {MICROS_PER_DAY}) = 1")
        tests.append(" OR ".join(conditions))
    rows_sql = (
        f"SELECT *, make_timestamp({build_created_at_sql(dimension.date_column, 't')}) AS time "
        f"FROM {raw_tables.build_visible_rows_sql(table)} t"
    )
    return not all(
        raw_tables.workspace.fetch_row(f"SELECT {join_with_commas(tests)} FROM ({rows_sql}) WHERE time IS NOT NULL")
    )
