"""Leak findings, and the exclusion of their tables and columns from the schema."""

from collections.abc import Iterable
from dataclasses import dataclass

from duckrt.schema.model import Column, Provenance, Schema, Table

MIN_LEAKY_COLUMN_FRACTION = 0.5  # at this fraction of leaky columns, a data mart is excluded entirely


@dataclass(frozen=True)
class LeakFinding:
    table: Table
    column: Column | None  # None for the whole table
    reason: str  # a verb phrase whose subject is the column, or the table if `column` is None
    in_mart: bool = False  # the table only describes another table's rows, so one query may have computed all of it


def _get_table_exclusion_reason(schema: Schema, table: Table, findings: list[LeakFinding]) -> str | None:
    """Return why all of `table` must be excluded, or None. A mart's set of rows leaks as much as its values."""
    for finding in findings:
        if finding.column is None:
            return f"the table {finding.reason}"
    mart_finding = next((finding for finding in findings if finding.in_mart), None)
    if mart_finding is None:
        return None
    leaky_columns = {finding.column for finding in findings}
    is_mostly_leaky = len(leaky_columns) >= MIN_LEAKY_COLUMN_FRACTION * len(schema.get_value_columns(table))
    if table.error_message or table.time_column in leaky_columns or is_mostly_leaky:
        assert mart_finding.column
        return f"the table is a data mart whose column {mart_finding.column.name} {mart_finding.reason}"
    return None


def _is_table_protected(schema: Schema, table: Table, required_tables: set[Table]) -> bool:
    """Test whether the query, an explicit link or the `include` argument needs `table`."""
    if table in required_tables or table.force_included or any(column.force_included for column in table.columns):
        return True
    return any(link.child is not table and link.provenance.source != "inferred" for link in schema.get_links_to(table))


def _exclude_column(schema: Schema, table: Table, column: Column, reason: str) -> None:
    if column.force_included or column.exclusion or column is table.time_column or column in table.key_columns:
        return
    if column.availability_provenance and column.availability_provenance.source != "inferred":
        return
    column.exclusion = Provenance("inferred", reason)
    schema.links = [link for link in schema.links if column not in link.columns]


def apply_findings(schema: Schema, findings: Iterable[LeakFinding], required_tables: set[Table]) -> None:
    """Exclude the tables and columns of `findings` from `schema`. `required_tables` can only lose columns."""
    findings_by_table: dict[Table, list[LeakFinding]] = {}
    for finding in findings:
        findings_by_table.setdefault(finding.table, []).append(finding)
    for table, table_findings in findings_by_table.items():
        is_protected = _is_table_protected(schema, table, required_tables)
        if not is_protected and (reason := _get_table_exclusion_reason(schema, table, table_findings)):
            schema.exclude_table(table, Provenance("inferred", reason))
            continue
        for finding in table_findings:
            if finding.column:
                _exclude_column(schema, table, finding.column, f"the column {finding.reason}")
