"""Splits named strings into the rows of a model table, with a format version and a checksum."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from duckrt.common.errors import DuckrtError

FORMAT_VERSION = 3
MODEL_TABLE_COLUMNS = {"format": "INTEGER", "part": "VARCHAR", "piece": "INTEGER", "content": "VARCHAR"}
MAX_PIECE_LENGTH = 100_000  # within the line limit of DuckDB's CSV reader

ModelTableRow = tuple[int, str, int, str]


def build_damaged_error(model_name: str, cause: str) -> DuckrtError:
    return DuckrtError(f"The fitted model '{model_name}' is damaged: {cause}. Create it again with rt_fit.")


def _compute_checksum(parts: dict[str, str]) -> str:
    digest = hashlib.sha256()
    for name, text in sorted(parts.items()):
        digest.update(f"{name}\0{text}\0".encode())
    return f"sha256:{digest.hexdigest()}"


def split_into_rows(parts: dict[str, str]) -> list[ModelTableRow]:
    return [
        (FORMAT_VERSION, name, piece, text[start : start + MAX_PIECE_LENGTH])
        for name, text in {**parts, "checksum": _compute_checksum(parts)}.items()
        for piece, start in enumerate(range(0, len(text), MAX_PIECE_LENGTH))
    ]


def join_rows(rows: Iterable[ModelTableRow], model_name: str) -> dict[str, str]:
    """The rows may come in any order."""
    pieces: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for row in rows:
        if None in row:
            raise build_damaged_error(model_name, "it holds a NULL")
        version, part, piece, content = row
        if version > FORMAT_VERSION:
            raise DuckrtError(
                f"The fitted model '{model_name}' is in format {version}, "
                f"and this duckrt reads up to format {FORMAT_VERSION}. Upgrade duckrt."
            )
        if version < 1:
            raise build_damaged_error(model_name, f"there is no format {version}")
        pieces[part].append((piece, content))
    if not pieces:
        raise build_damaged_error(model_name, "it has no rows")
    parts = {part: "".join(content for _, content in sorted(part_pieces)) for part, part_pieces in pieces.items()}
    if parts.pop("checksum", None) != _compute_checksum(parts):
        raise build_damaged_error(model_name, "rows were changed, added or removed")
    return parts
