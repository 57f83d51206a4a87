"""Finds the join path from the target table to a table that an aggregate reads."""

from collections.abc import Iterator
from dataclasses import dataclass

from duckrt.common.errors import DuckrtError
from duckrt.schema.model import Link, Schema, Table

MAX_HOPS = 5
MAX_SUGGESTED_LINKS = 4


@dataclass(frozen=True)
class Hop:
    link: Link
    is_to_parent: bool

    @property
    def end_table(self) -> Table:
        return self.link.parent if self.is_to_parent else self.link.child


HopPath = tuple[Hop, ...]


def find_event_path(schema: Schema, entity_table: Table, event_table: Table, via: list[Link]) -> HopPath:
    """Return the best path that includes a hop to a child table, or raise an error."""
    paths = [
        path
        for path in _iter_paths(schema, entity_table, (), allow_child_hops=True)
        if path[-1].end_table is event_table and _has_child_hop(path)
    ]
    if not paths:
        raise DuckrtError(_format_missing_link_error(entity_table, event_table))
    return _select_best_path(paths, via, entity_table, event_table)


def find_parent_path(schema: Schema, child: Table, parent: Table, via: list[Link]) -> HopPath | None:
    """Return the best path that has only hops to parent tables."""
    paths = [path for path in _iter_paths(schema, child, (), allow_child_hops=False) if path[-1].end_table is parent]
    return _select_best_path(paths, via, child, parent) if paths else None


def find_owner_paths(schema: Schema, entity_table: Table, table: Table, via: list[Link]) -> list[HopPath]:
    """Return the paths that must all lead from an entity to a row of `table`, for that row to apply to it.

    That is the path to a descendant, or else one through each ancestor that `table` links to, such as a product and
    a store. A table with neither, such as a calendar, has no path.
    """
    paths_by_parent: dict[Table, list[HopPath]] = {}
    for path in _iter_paths(schema, entity_table, (), allow_child_hops=True):
        if path[-1].end_table is table and not path[-1].is_to_parent:
            paths_by_parent.setdefault(path[-1].link.parent, []).append(path)
    paths = [path for same_parent in paths_by_parent.values() for path in same_parent]
    if descents := [path for path in paths if not path[0].is_to_parent]:
        return [_select_best_path(descents, via, entity_table, table)]
    ascents = [[path for path in each if not _has_child_hop(path[:-1])] for each in paths_by_parent.values()]
    return [
        _select_best_path(each, via, entity_table, table) for each in list(filter(None, ascents)) or [paths] if each
    ]


def _has_child_hop(path: HopPath) -> bool:
    return any(not hop.is_to_parent for hop in path)


def _iter_paths(schema: Schema, start: Table, prefix: HopPath, allow_child_hops: bool) -> Iterator[HopPath]:
    """Yield the paths that go to parents, then to children, then to parents.

    A second run of hops to children would join unrelated rows.
    """
    if prefix:
        yield prefix
    if len(prefix) == MAX_HOPS:
        return
    table = prefix[-1].end_table if prefix else start
    hops = [Hop(link, True) for link in schema.get_links_from(table) if Hop(link, False) not in prefix]
    if allow_child_hops and not (_has_child_hop(prefix) and prefix[-1].is_to_parent):
        hops += [Hop(link, False) for link in schema.get_links_to(table)]
    for hop in hops:
        if hop not in prefix:
            yield from _iter_paths(schema, start, (*prefix, hop), allow_child_hops)


def _select_best_path(paths: list[HopPath], via: list[Link], start: Table, end: Table) -> HopPath:
    """Prefer more links of `via`, then fewer hops, then fewer hops to parents. A tie is an error."""

    def compute_cost(path: HopPath) -> tuple[int, int, int]:
        via_count = len({hop.link for hop in path} & set(via))
        return -via_count, len(path), sum(hop.is_to_parent for hop in path)

    min_cost = min(map(compute_cost, paths))
    best_paths = [path for path in paths if compute_cost(path) == min_cost]
    if len(best_paths) == 1:
        return best_paths[0]
    shared_links = set.intersection(*({hop.link for hop in path} for path in best_paths))
    link_names = sorted({hop.link.name for path in best_paths for hop in path if hop.link not in shared_links})
    suggestions = " or ".join(f"via := ['{name}']" for name in link_names[:MAX_SUGGESTED_LINKS])
    raise DuckrtError(
        f"There is more than one join path from '{start.name}' to '{end.name}'. "
        f"Choose with {suggestions or 'a view that keeps one of them'}."
    )


def _format_missing_link_error(entity_table: Table, event_table: Table) -> str:
    source_table = entity_table.derived_from or entity_table
    key_columns = entity_table.key_columns
    key_name = source_table.format_columns(*key_columns) if key_columns else f"{source_table.name}.<key>"
    if entity_table.derived_from and not source_table.validity_columns:
        return (
            f"No link leads from '{event_table.name}' to '{key_name}'. "
            f"Make a view of its distinct values, and link '{event_table.name}' to that with links := [...]."
        )
    return (
        f"No link leads from '{event_table.name}' to '{source_table.name}'. "
        f"Give one: links := ['{event_table.name}.<column> -> {key_name}']."
    )
