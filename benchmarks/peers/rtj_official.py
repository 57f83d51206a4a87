"""The official RT-J preprocessing and sampler, on a RelBench directory. Imports nothing from duckrt."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Without compilation, the official attention needs no C++ compiler.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
os.environ.setdefault("WANDB_MODE", "disabled")

import numpy as np
import torch
from rt import rustler
from rt.data import RustlerDataset, get_tasks, process_batch

EMBEDDER_NAME = "precomputed"
TEXT_WIDTH = 384


def generate_random_embeddings(strings: Sequence[str]) -> np.ndarray:
    return np.random.default_rng(0).normal(0, TEXT_WIDTH**-0.5, (len(strings), TEXT_WIDTH))


class OfficialSampler:
    def __init__(
        self,
        database_directory: Path,
        task_name: str,
        work_directory: Path,
        embed_strings: Callable[[Sequence[str]], np.ndarray] = generate_random_embeddings,
    ) -> None:
        self.work_directory = work_directory
        self.task_name = task_name
        source = str(database_directory)
        rustler.preprocess(source, str(work_directory), source=source, skip_tasks=False)
        (output_directory,) = (path.parent for path in work_directory.glob("*/text.json"))
        self.strings: list[str] = json.loads((output_directory / "text.json").read_text())
        embeddings = torch.tensor(embed_strings(self.strings)).bfloat16().view(torch.int16).numpy()
        embeddings.tofile(output_directory / f"text_emb_{EMBEDDER_NAME}.bin")
        self.tasks = get_tasks(str(work_directory), [(output_directory.name, task_name)], ("test",))
        tables = json.loads((output_directory / "table_info.json").read_text())
        self.node_offsets: dict[str, int] = {name: table["node_idx_offset"] for name, table in tables.items()}

    def locate_node(self, node: int) -> tuple[str, str, int]:
        """Return the node's table, its split ('Db' for a database table, or 'Train'), and its row index in the file."""
        offset, name = max(
            ((offset, name) for name, offset in self.node_offsets.items() if offset <= node), key=lambda item: item[0]
        )
        table, split = name.split(":")
        return table, split, node - offset

    def sample_contexts(
        self,
        row_indices: Sequence[int],
        cell_count: int,
        local_cells: int = 256,
        width: int = 32,
        recency: bool = True,
        seed: int = 0,
        cutoff_seconds: int | None = None,
    ) -> dict[str, Any]:
        """Return a batch for these rows of the test split. `cutoff_seconds` is a Unix timestamp."""
        dataset = RustlerDataset(
            self.tasks,
            str(self.work_directory),
            global_rank=0,
            local_rank=0,
            world_size=1,
            local_ctx_size_list=[local_cells],
            bfs_width_list=[width],
            num_walks=10_000,
            walk_length=20,
            prefer_latest_list=[recency],
            mask_prob_max=0,
            embedder=EMBEDDER_NAME,
            d_text=TEXT_WIDTH,
            shuffle_seed=0,
            context_seed=seed,
            items_per_task=-1,
            quiet=True,
            ignore_data_errors=False,
            mmap_populate=False,
            legacy_boolean=False,
            timeout_per_item=30.0,
            vector_db_path=None,
            db_cutoff=cutoff_seconds,
        )
        nodes = [self.node_offsets[f"{self.task_name}:Test"] + index for index in row_indices]
        batch = process_batch(dataset.sampler.batch_for_nodes_py(nodes, 0, cell_count), TEXT_WIDTH)
        batch.pop("batch_mask", None)
        return batch
