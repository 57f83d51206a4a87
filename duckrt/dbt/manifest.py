"""Derives keys and links from the data tests in a dbt manifest, and reads its `meta` entries."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_UNIQUENESS_TESTS = ("unique", "unique_combination_of_columns")
_ZERO_THRESHOLDS = ("!=0", "<>0", ">0", ">=1")  # dbt's default `error_if`, and its equivalents


@dataclass(frozen=True)
class DbtColumns:
    """Some columns of one relation. All names are in lower case."""

    table_paths: tuple[tuple[str, ...], ...]  # (database, schema, table) in this target, and then under --defer
    names: tuple[str, ...]


@dataclass(frozen=True)
class DbtConstraints:
    key_candidates: list[DbtColumns]  # in order of preference
    links: list[tuple[DbtColumns, DbtColumns]]  # (child, parent)


def _resolve_columns(manifest: Any, node_id: str, names: list[str]) -> DbtColumns:
    node = manifest.nodes.get(node_id) or manifest.sources[node_id]
    relations = filter(None, (node, getattr(node, "defer_relation", None)))
    table_paths = tuple(
        tuple(str(part).lower() for part in (relation.database, relation.schema, relation.identifier))
        for relation in relations
    )
    return DbtColumns(table_paths, tuple(str(name).strip('"').lower() for name in names))


def _find_tested_node_id(manifest: Any, test: Any) -> str | None:
    if test.attached_node:
        return test.attached_node
    # A test on a source has no attached node, and names the source only in its `model` argument.
    model_argument = test.test_metadata.kwargs.get("model", "")
    for node_id in test.depends_on.nodes:
        source = manifest.sources.get(node_id)
        if source and f"source('{source.source_name}', '{source.name}')" in model_argument:
            return source.unique_id
    return None


def _fails_on_any_row(config: Any) -> bool:
    """Whether one offending row anywhere in the table makes the test an error."""
    has_default_threshold = config.error_if.replace(" ", "") in _ZERO_THRESHOLDS and config.fail_calc == "count(*)"
    return has_default_threshold and config.severity.lower() == "error" and not config.where and config.limit != 0


def read_constraints(manifest: Any) -> DbtConstraints:
    unique_columns = []
    not_null_columns = set()
    links = []
    for _, test in sorted(getattr(manifest, "nodes", {}).items()):
        if not getattr(test, "test_metadata", None) or not (node_id := _find_tested_node_id(manifest, test)):
            continue
        test_name = test.test_metadata.name
        arguments = test.test_metadata.kwargs
        names = arguments.get("combination_of_columns") or [arguments.get("column_name")]
        columns = _resolve_columns(manifest, node_id, names)
        # Dangling foreign keys are harmless, but a key must be unique over every row.
        if test_name in _UNIQUENESS_TESTS and _fails_on_any_row(test.config):
            unique_columns.append(columns)
        elif test_name == "not_null":
            not_null_columns.add(columns)
        elif test_name == "relationships":
            parent_id = next((other_id for other_id in test.depends_on.nodes if other_id != node_id), node_id)
            links.append((columns, _resolve_columns(manifest, parent_id, [arguments.get("field")])))
    referenced_columns = dict.fromkeys(parent for _, parent in links)
    unique_columns.sort(key=lambda columns: (columns not in referenced_columns, columns not in not_null_columns))
    return DbtConstraints([*unique_columns, *referenced_columns], links)


def _iter_properties(manifest: Any) -> Iterator[tuple[str, list[str], Any]]:
    """Yield (node id, column names, properties) for each column, and with no names, for each node and source."""
    for node_id, node in sorted({**getattr(manifest, "nodes", {}), **getattr(manifest, "sources", {})}.items()):
        yield node_id, [], node
        for column in getattr(node, "columns", {}).values():
            yield node_id, [column.name], column


def read_meta(manifest: Any, key: str) -> list[tuple[DbtColumns, Any]]:
    """Return each value of `key` in the `meta` of a column, or with no names, of a model, seed, snapshot or source."""
    entries = []
    for node_id, names, owner in _iter_properties(manifest):
        # Since dbt 1.10, `meta` belongs under `config`.
        meta = (getattr(owner, "meta", None) or {}) | (getattr(getattr(owner, "config", None), "meta", None) or {})
        if key in meta:
            entries.append((_resolve_columns(manifest, node_id, names), meta[key]))
    return entries


def read_descriptions(manifest: Any) -> list[tuple[DbtColumns, str]]:
    return [
        (_resolve_columns(manifest, node_id, names), owner.description)
        for node_id, names, owner in _iter_properties(manifest)
        if getattr(owner, "description", None)
    ]
