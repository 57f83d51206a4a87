"""The collations of the caller's text columns, which the wire types of the workspace do not carry."""

from collections.abc import Iterable

from duckrt.common.sql_text import quote_identifier
from duckrt.schema.model import Column, Link
from duckrt.schema.types import has_text_wire_type


def build_collated_sql(value_sql: str, collation: str) -> str:
    return f"({value_sql} COLLATE {quote_identifier(*collation.split('.'))})" if collation else value_sql


def build_collated_field_sql(column: Column, alias: str) -> str:
    """Return the wire value of `column`, which compares, groups and hashes as it does in the caller's session."""
    return build_collated_sql(f"{alias}.{column.field}", column.collation)


def list_link_collations(link: Link) -> list[str]:
    """Return the collation with which each pair of columns of `link` is compared. Either side can supply it."""
    return [
        (column.collation or parent_column.collation) if has_text_wire_type(parent_column.type) else ""
        for column, parent_column in zip(link.columns, link.parent_columns, strict=True)
    ]


def has_collated_link(links: Iterable[Link]) -> bool:
    return any(any(list_link_collations(link)) for link in links)
