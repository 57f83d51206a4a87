"""The overlap between the labeled rows in duckrt's contexts and those in the official sampler's.

    python -m benchmarks.rtj_peers --data DIRECTORY

Both samplers are random, so the upper bound is the overlap between two seeds of the official sampler.
"""

import argparse
import logging
import tempfile
from itertools import product
from pathlib import Path

import duckdb
import numpy as np

from benchmarks.harness.tasks import Task, find_tasks
from benchmarks.peers.rtj_official import OfficialSampler
from benchmarks.rtj_task import (
    TINY_CONFIG,
    build_rows_argument,
    count_test_rows,
    load_label_table,
    write_random_checkpoint,
)
from duckrt.common.sql_text import quote_literal

LOCAL_CELLS = 256


def sample_official_peers(
    sampler: OfficialSampler, row_indices: list[int], cell_count: int, recency: bool, seed: int
) -> list[set[str]]:
    """Return, for each query row, the keys of the labeled rows after tier 0."""
    batch = sampler.sample_contexts(row_indices, cell_count, LOCAL_CELLS, recency=recency, seed=seed)
    peers = []
    for nodes, roots, is_padding in zip(batch["node_idxs"], batch["seed_node_idxs"], batch["is_padding"], strict=True):
        locations = map(sampler.locate_node, nodes[(roots != nodes[0]) & ~is_padding].unique().tolist())
        peers.append({f"{split.lower()} {index}" for table, split, index in locations if table == sampler.task_name})
    return peers


def sample_duckrt_peers(
    connection: duckdb.DuckDBPyConnection, arguments: str, task: Task, row_indices: list[int]
) -> list[set[str]]:
    result = connection.execute(
        f"SELECT row_key, list(source_key) FROM rt_context({arguments}, {build_rows_argument(row_indices)}) "
        f"WHERE tier > 0 AND source_table = {quote_literal(task.name)} GROUP BY row_key"
    )
    peers_by_key = dict(result.fetchall())
    return [set(peers_by_key.get(f"test {index}", ())) for index in row_indices]


def compute_overlap(left_sets: list[set[str]], right_sets: list[set[str]]) -> float:
    """Return the Dice coefficient over all query rows."""
    pairs = list(zip(left_sets, right_sets, strict=True))
    return 2 * sum(len(left & right) for left, right in pairs) / sum(len(left) + len(right) for left, right in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--task", default="rel-f1/driver-dnf")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--cells", type=int, nargs="+", default=[1024, 8192])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    (task,) = find_tasks(arguments.data, [arguments.task])
    row_indices = np.linspace(0, count_test_rows(task) - 1, arguments.rows).astype(int).tolist()
    with (
        tempfile.TemporaryDirectory() as directory,
        duckdb.connect(config={"threads": arguments.threads}) as connection,
    ):
        sampler = OfficialSampler(task.directory, task.name, Path(directory) / "official")
        checkpoint = write_random_checkpoint(Path(directory) / "model", TINY_CONFIG)
        call = f"{load_label_table(connection, task)}, model := {quote_literal(checkpoint)}, head := 'none'"
        print("| Cells | Recency | Peers per row, duckrt | Peers per row, official | Overlap | Official with itself |")
        print("|---|---|---|---|---|---|")
        for cell_count, recency in product(arguments.cells, (True, False)):
            options = f"cells := {cell_count}, recency := {recency}"
            duckrt_peers = sample_duckrt_peers(connection, f"{call}, {options}", task, row_indices)
            official_peers = sample_official_peers(sampler, row_indices, cell_count, recency, seed=0)
            reseeded_peers = sample_official_peers(sampler, row_indices, cell_count, recency, seed=1)
            columns = [
                f"{cell_count:,}",
                str(recency),
                f"{np.mean([len(peers) for peers in duckrt_peers]):.0f}",
                f"{np.mean([len(peers) for peers in official_peers]):.0f}",
                f"{compute_overlap(duckrt_peers, official_peers):.0%}",
                f"{compute_overlap(reseeded_peers, official_peers):.0%}",
            ]
            print(f"| {' | '.join(columns)} |")


if __name__ == "__main__":
    main()
