"""The schema model: tables, columns and links (foreign keys), and the role of each column."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.schema.time_encodings import TimeEncoding, TimeGrain
from duckrt.schema.types import DATETIME_FAMILIES, NUMERIC_FAMILIES, TypeFamily, get_type_family

ProvenanceSource = Literal["declared", "given", "inferred"]

MAX_CHILD_DEPTH = 2

_VALUE_ROLES = ("number", "text", "datetime", "boolean")
# An identifier is never a feature, but the data may still show that it is a key.
_ROLES_BY_FAMILY = {TypeFamily.TEXT: "text", TypeFamily.BOOLEAN: "boolean", TypeFamily.UUID: "identifier"}


@dataclass(frozen=True)
class Provenance:
    """The source of a key, link, time column or exclusion, and the reason that rt_schema() shows for it."""

    source: ProvenanceSource
    note: str = ""


GIVEN = Provenance("given")
IN_EXCLUDE = Provenance("given", "in exclude")


class KeyTier(IntEnum):
    """How strongly a column's name suggests that it is the table's key. Lower is stronger."""

    GENERIC_ID = 0  # id, row_id
    TABLE_ID = 1  # customer_id in customers
    ABBREVIATED_ID = 2  # cust_id in customers
    FIRST_ID = 3  # any other id, or a natural key such as isbn, in the first column
    TEXT = 4  # text in the first column, or text named code or sku


class MatchLevel(IntEnum):
    """How well a link's column name matches its parent. A higher level needs more evidence from the data."""

    EXACT = 0  # the name identifies the parent
    PARTIAL = 1  # the name resembles the parent's
    VALUES_ONLY = 2  # only the values can identify the parent


@dataclass(frozen=True)
class NestedField:
    """Where a STRUCT, MAP, LIST or JSON column holds the values of a field."""

    column: str
    paths: tuple[str, ...]  # JSON paths that differ only in letter case
    summary: str  # of a list: count, items, mean or max. Empty for a scalar
    list_name: str  # shared by the summaries of one list


@dataclass(eq=False)
class Column:
    name: str
    type: str
    index: int
    exclusion: Provenance | None = None  # set if the values must not be used as features or context
    force_included: bool = False  # listed in `include`, so no leakage check excludes it
    parsed_family: TypeFamily | None = None  # set for encoded times, and for text that contains numbers
    time_encoding: TimeEncoding | None = None
    sentinels: tuple[str, ...] = ()  # the names in SENTINEL_RANGES that occur in this column and mean NULL
    real_sentinels: tuple[str, ...] = ()  # those that are real dates, since other values surround them
    may_be_time: bool = False  # transferred despite `exclude`, since it may be what dates the rows
    decimal_separator: str = ""  # set for text that contains formatted numbers, such as $1,200.50
    note: str = ""  # shown by rt_schema()
    # The date of the same row until which the cell is masked. A date that is written when it happens has itself.
    available_at: "Column | None" = field(default=None, repr=False)
    availability_delay: int = 0  # microseconds after `available_at`
    is_known_at_creation: bool = False  # a planned date, or a cell that is declared to be written with its row
    placeholders: tuple[float | str, ...] = ()  # the wire values that it holds before `available_at`, commonest first
    availability_provenance: Provenance | None = None
    collation: str = ""  # of a VARCHAR: its own, or else the caller's default_collation
    comment: str = ""  # the COMMENT ON text, or the dbt description
    nested_field: NestedField | None = None  # set if the workspace computes it from another column
    is_sent_as_json: bool = False  # a nested column of which only the fields are read
    # The declarations of its fields, by lower-case name. Only the rows show which fields exist.
    named_fields: "dict[str, Column]" = field(default_factory=dict, repr=False)

    @property
    def family(self) -> TypeFamily:
        return self.parsed_family or get_type_family(self.type)

    @property
    def field(self) -> str:
        """The column's name in the workspace, whose SQL never contains a user-defined name."""
        return f"c{self.index}"

    def contains_field(self, field_name: str) -> bool:
        """Return whether this column is the field `field_name`, or an object or list above it. Ignores case."""
        return f"{field_name.lower()}.".startswith(f"{self.name.lower()}.")

    def set_time_encoding(self, encoding: TimeEncoding | None) -> None:
        self.time_encoding = encoding
        self.parsed_family = None
        if encoding:
            self.parsed_family = TypeFamily.TIMESTAMP if encoding.grain is TimeGrain.INSTANT else TypeFamily.DATE


@dataclass(frozen=True)
class Backfill:
    """A table's first bulk load, whose stamp does not say when its rows became known. Times are in microseconds."""

    end_time: int
    typical_delay: int  # of the rows that arrived later, which is assumed for those of the backfill


@dataclass(eq=False)
class Table:
    name: str
    sql_name: str  # quoted, and fully qualified if the table is in a catalog
    columns: list[Column]
    key_columns: tuple[Column, ...] = ()
    key_provenance: Provenance | None = None
    time_column: Column | None = None
    time_provenance: Provenance | None = None
    time_parts: tuple[Column, ...] = ()  # `time_column` and the others, if the time is a period such as (year, month)
    row_id_columns: tuple[Column, ...] = ()  # unique, once rows that were loaded twice are removed
    arrival_column: Column | None = None  # when a row was written, if that can be after its own time
    arrival_provenance: Provenance | None = None
    backfill: Backfill | None = None
    index: int = -1  # among the tables that the call reads
    # An entity with no table of its own consists of the distinct values of some columns of this source table.
    derived_from: "Table | None" = None
    validity_columns: tuple[Column, ...] = ()  # (valid from, valid to), if each row is a version of an entity
    entity_key_columns: tuple[Column, ...] = ()  # identify the entity that a row is a version of
    key_candidates: dict[Column, KeyTier] = field(default_factory=dict)  # in order of preference
    exclusion: Provenance | None = None  # set if the whole table is excluded
    force_included: bool = False
    known_ahead_columns: tuple[Column, ...] | None = None  # declared in dbt meta; empty for the whole table
    error_message: str = ""  # raised by any prediction query that reaches this table
    comment: str = ""  # the COMMENT ON text, or the dbt description

    def find_column(self, name: str) -> Column | None:
        """Return the column called `name`, ignoring case, or None."""
        return next((column for column in self.columns if column.name.lower() == name.lower()), None)

    def get_column(self, name: str) -> Column:
        """Return the column called `name`, ignoring case, or raise DuckrtError."""
        if column := self.find_column(name):
            return column
        suggestion = format_suggestion(name, (column.name for column in self.columns))
        raise DuckrtError(f"Table '{self.name}' has no column '{name}'. {suggestion}")

    def list_time_parts(self) -> tuple[Column, ...]:
        """Return the value of `time_parts` that the encoding of `time_column` implies."""
        column = self.time_column
        indices = column.time_encoding.part_indices if column and column.time_encoding else ()
        return (column, *map(self.get_column_by_index, indices)) if column and indices else ()

    def has_values(self, column: Column) -> bool:
        """Return whether inference may read `column`. It reads an excluded column only to date the rows."""
        if column is self.time_column or column in self.time_parts:
            return True
        if column.exclusion:
            return column.may_be_time and column.exclusion == IN_EXCLUDE
        return column.family not in (TypeFamily.LIST, TypeFamily.OTHER) and not column.nested_field

    def get_column_by_index(self, index: int) -> Column:
        """Search by `Column.index`, since the indices of a stored model may have gaps."""
        return next(column for column in self.columns if column.index == index)

    def format_columns(self, *columns: Column) -> str:
        """Return `table.column` or `table.(a, b)`, unquoted, for display."""
        names = ", ".join(column.name for column in columns)
        return f"{self.name}.{names}" if len(columns) == 1 else f"{self.name}.({names})"


@dataclass(eq=False)
class Link:
    """A foreign key from `columns` of `child` to `parent_columns` of `parent`."""

    child: Table
    columns: tuple[Column, ...]
    parent: Table
    parent_columns: tuple[Column, ...]
    provenance: Provenance
    index: int = -1  # among the links that the call reads
    match_level: MatchLevel = MatchLevel.EXACT  # applies to inferred links
    is_date_proposal: bool = False  # kept only if the rows show that the parent is a date dimension

    @property
    def field(self) -> str:
        """The name of the child's workspace column that contains the parent's row id."""
        return f"p{self.index}"

    @property
    def name(self) -> str:
        return self.child.format_columns(*self.columns)

    @property
    def is_list(self) -> bool:
        return self.columns[0].family is TypeFamily.LIST

    def __str__(self) -> str:
        return f"{self.name} -> {self.parent.format_columns(*self.parent_columns)}"


@dataclass
class Schema:
    tables: list[Table] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    unread_tables: list[Table] = field(default_factory=list)  # listed by rt_schema(), but otherwise unused

    def find_table(self, name: str) -> Table | None:
        """Return the table called `name`, ignoring case, or None."""
        return next((table for table in self.tables if table.name.lower() == name.lower()), None)

    def get_table(self, name: str) -> Table:
        """Return the table called `name`, ignoring case, or raise DuckrtError."""
        if table := self.find_table(name):
            return table
        suggestion = format_suggestion(name, (table.name for table in self.tables))
        raise DuckrtError(f"There is no table '{name}'. {suggestion}")

    def get_links_from(self, child: Table) -> list[Link]:
        """Return the links of `child` that reference a single parent row, so not list-valued links."""
        return [link for link in self.links if link.child is child and not link.is_list]

    def get_links_to(self, parent: Table) -> list[Link]:
        """Return the links that reference a single row of `parent`, so not list-valued links."""
        return [link for link in self.links if link.parent is parent and not link.is_list]

    def find_link(self, table: Table, column: Column) -> Link | None:
        """Return the first link from `table` that includes `column`, or None."""
        return next((link for link in self.links if link.child is table and column in link.columns), None)

    def get_column_role(self, table: Table, column: Column) -> str:
        """Return the value of rt_schema()'s `role` column."""
        if column is table.time_column or column in table.time_parts:
            return "time"
        if self.find_link(table, column):
            return "link"
        if column in table.key_columns or any(column in link.parent_columns for link in self.get_links_to(table)):
            return "key"
        if column.exclusion:
            return "skipped"
        if column.family in NUMERIC_FAMILIES:
            return "number"
        if column.family in DATETIME_FAMILIES:
            return "datetime"
        return _ROLES_BY_FAMILY.get(column.family, "skipped")

    def get_value_columns(self, table: Table) -> list[Column]:
        """Return the columns whose values may be used as features or context."""
        return [column for column in table.columns if self.get_column_role(table, column) in _VALUE_ROLES]

    def find_reachable_tables(self, start_table: Table, required_tables: list[Table]) -> set[Table]:
        """Return the tables that a prediction query on `start_table` can read.

        They are its ancestors, descendants of those within MAX_CHILD_DEPTH links, `required_tables`, and the
        ancestors of all of these.
        """
        reachable = self._expand_to_ancestors({start_table})
        for _ in range(MAX_CHILD_DEPTH):
            reachable |= {link.child for link in self.links if link.parent in reachable}
        return self._expand_to_ancestors(reachable | set(required_tables))

    def _expand_to_ancestors(self, tables: set[Table]) -> set[Table]:
        parents = {link.parent for link in self.links if link.child in tables}
        # The attributes of a versioned entity are in its version table, which therefore counts as a parent.
        parents |= {
            table.derived_from for table in tables if table.derived_from and table.derived_from.validity_columns
        }
        return tables if parents <= tables else self._expand_to_ancestors(tables | parents)

    def exclude_table(self, table: Table, reason: Provenance | None = None) -> None:
        """Move `table` to `unread_tables` and remove its links."""
        table.exclusion = reason
        self.remove_table(table)
        self.unread_tables.append(table)

    def remove_table(self, table: Table) -> None:
        """Remove `table` and its links."""
        self.tables.remove(table)
        self.links = [link for link in self.links if table not in (link.child, link.parent)]

    def assign_indices(self) -> None:
        """Sort and number the tables and links by name, so that results do not depend on their creation order."""
        self.tables.sort(key=lambda table: table.name.lower())
        # The sort is stable, so candidate links for one column stay in their order of preference.
        self.links.sort(key=lambda link: (link.name if link.provenance.source == "inferred" else str(link)).lower())
        for index, table in enumerate(self.tables):
            table.index = index
        for index, link in enumerate(self.links):
            link.index = index


@dataclass
class RoleExclusions:
    """Columns for which the call's arguments disable the inference of each role."""

    keys: set[Column] = field(default_factory=set)
    links: set[Column] = field(default_factory=set)
    times: set[Column] = field(default_factory=set)
