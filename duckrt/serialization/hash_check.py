"""Detects a change in DuckDB's hash(), which is not stable between versions.

A stored model holds no hash values. But hashes break ties, draw the rows of contexts, and assign rows to folds.
"""

from duckrt.common.errors import DuckrtError
from duckrt.common.workspace import Workspace

FORMAT_1_HASH_PROBE = "13028188106081491212 688781405475438203"  # of the DuckDB version that wrote format 1

_PROBE_SQL = (
    "SELECT concat_ws(' ', hash(0, 1::BIGINT, 'a', 1.5::DOUBLE), "
    "hash(hash(7::BIGINT), 'a longer string than twelve bytes'))"
)


def compute_hash_probe(workspace: Workspace) -> str:
    """Return the hashes of fixed values of each wire type."""
    return workspace.fetch_row(_PROBE_SQL)[0]


def check_hash_probe(stored_probe: str, has_folds: bool, workspace: Workspace, model_name: str) -> None:
    """Raise an error if rows would reach the estimator that was trained on them. Otherwise add a notice."""
    if stored_probe == compute_hash_probe(workspace):
        return
    cause = f"'{model_name}' was fitted with a DuckDB version whose hash() differs from this one's"
    if has_folds:
        raise DuckrtError(f"{cause}, so its held-out folds cannot be reproduced. Fit again.")
    workspace.add_notice(f"{cause}. Contexts are sampled differently, so scores can differ slightly from earlier ones.")
