"""Trains the built-in model briefly without each of its parts, and scores it alone on the suite and on demand."""

import argparse
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.datasets import raw_cell_tasks
from benchmarks.datasets.demand_series import TASKS as DEMAND_TASKS
from benchmarks.datasets.demand_situations import Situation
from benchmarks.harness.instrumentation import (
    capture,
    compute_error,
    compute_error_ratio,
    limit_train_rows,
    list_scalar_tasks,
)
from benchmarks.harness.protocols import Settings
from benchmarks.pretraining.demand_contexts import capture_task
from duckrt.common.workspace import Workspace
from duckrt.heads.backbone import Backbone
from duckrt.heads.ensemble import ModelOutputs
from duckrt.heads.predictions import concatenate_predictions
from duckrt.model.attention_plan import ATTENTION_TYPES
from duckrt.model.cells import Cells
from duckrt.model.channels import HISTORY_ROLES, LABEL_ROLES, TABLE_ROLES, Role
from duckrt.model.checkpoints import load_model
from duckrt.model.transformer import RelationalTransformer
from duckrt.pipeline.results import take_rows
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.corpus import Corpus
from duckrt.pretraining.shards import ShardKind, list_shards
from duckrt.pretraining.sources import find_databases
from duckrt.pretraining.trainer import initialize_model, train_model

CellTransform = Callable[[Cells], Cells]
Captured = tuple[list, np.ndarray]
FEW_LABELS = 100
BRIEF_BATCH_SIZE = 256


def keep_cells(cells: Cells) -> Cells:
    return cells


def build_role_filter(*roles: Role) -> CellTransform:
    return lambda cells: cells.filter_cells(~np.isin(cells.role, roles))


TRANSFORMS: dict[str, CellTransform] = {
    "no history cells": build_role_filter(*HISTORY_ROLES),
    "no feature cells": build_role_filter(Role.FEATURE, Role.LABEL_FEATURE),
    "no label cells": build_role_filter(*LABEL_ROLES),
    "no table cells": build_role_filter(*TABLE_ROLES),
}
OMITTED_POOLS = {"no real databases": ShardKind.REAL, "no panels": ShardKind.PANELS}
VARIANTS = [
    "untrained",
    "shipped",
    "whole",
    *TRANSFORMS,
    *(f"no {name} attention" for name in ATTENTION_TYPES),
    *OMITTED_POOLS,
]


def train_variant(corpus: Corpus, config: TrainingConfig, variant: str = "whole") -> RelationalTransformer:
    if variant == "shipped":
        return load_model("base", "binary", "cpu", "auto")
    model = initialize_model(config)
    if variant == "untrained":
        return model
    for name in (name for name in ATTENTION_TYPES if variant == f"no {name} attention"):
        for block in model.blocks:
            block.attns[name].wo.weight.register_hook(torch.zeros_like)  # it starts at zero, and so stays there
    transform = TRANSFORMS.get(variant, keep_cells)
    pools = {kind: pool for kind, pool in corpus.pools.items() if kind is not OMITTED_POOLS.get(variant)}
    changed = Corpus({kind: replace(pool, cells=transform(pool.cells)) for kind, pool in pools.items()}, {})
    with tempfile.TemporaryDirectory() as directory:
        train_model(model, changed, config, Path(directory))
        return load_model(directory, "binary", "cpu", "auto")


def build_training_parser(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.pretraining.{module}", description=description)
    parser.add_argument("--examples", type=Path, help="as mined by `duckrt pretrain` with its defaults")
    parser.add_argument("--steps", type=int, default=1000)
    return parser


def capture_suites(data: Path, split: str) -> dict[str, list[Captured]]:
    """Each task's contexts and true labels. They are the same for every variant, as the shipped config encodes them."""

    def inspect_batch(batch, backbone):
        return batch.estimator, batch.estimator.build_contexts(batch.context, batch.query_rows).cells

    def capture_demand(situation: str) -> list[Captured]:
        return [capture_task(task, data / "demand", split, situation, inspect_batch) for task in DEMAND_TASKS]

    tasks = list_scalar_tasks(data / "eval", [])
    settings = Settings(split, head="none", threads=1)
    suites = {"Suite": [capture(task, settings, inspect_batch) for task in tasks]}
    suites |= {situation: capture_demand(situation) for situation in Situation}
    with limit_train_rows(FEW_LABELS):
        suites[f"{FEW_LABELS} labels"] = [capture(task, settings, inspect_batch) for task in tasks]
    return suites | {"No feature holds it": list(raw_cell_tasks.capture_all(inspect_batch))}


def compute_errors(model: RelationalTransformer, tasks: list[Captured], transform: CellTransform) -> list[float]:
    backbone = Backbone(model, Workspace(1, "1GB"))
    errors = []
    for batches, labels in tasks:
        predictions = []
        for estimator, cells in batches:
            outputs = backbone.decode(backbone.compute_states(transform(cells)), estimator.extractor.target.is_binary)
            predictions.append(estimator.build_predictions(ModelOutputs(outputs), 0.8))
        is_scored = np.isfinite(labels)
        columns = take_rows(concatenate_predictions(predictions), np.flatnonzero(is_scored))
        errors.append(compute_error(labels[is_scored], [columns]))
    return errors


def main() -> None:
    parser = build_training_parser("ablations", __doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of eval/, demand/ and pretrain/")
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="the first is the reference")
    parser.add_argument("--each-task", action="store_true", help="also print the ratio of each task")
    args = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    config = TrainingConfig(steps=args.steps, save_every=args.steps, batch=BRIEF_BATCH_SIZE)
    corpus = Corpus({}, {})
    if not {"untrained", "shipped"}.issuperset(args.variants):
        if not args.examples:
            parser.error("a variant that is trained needs --examples")
        corpus = Corpus.from_shards(
            list_shards(find_databases([args.data / "pretrain"]), config), args.examples, config
        )
    suites = capture_suites(args.data, args.split)
    print("| Variant | Suite and demand |", *(f"{name}, {len(tasks)} tasks |" for name, tasks in suites.items()))
    reference = None
    for variant in args.variants:
        model = train_variant(corpus, config, variant)
        transform = TRANSFORMS.get(variant, keep_cells)
        errors = {name: compute_errors(model, tasks, transform) for name, tasks in suites.items()}
        errors = {"Suite and demand": errors["Suite"] + errors[Situation.WHOLE_HISTORY], **errors}
        reference = reference or errors
        print(
            f"| {variant} |",
            *(f"{compute_error_ratio(errors[name], reference[name]):.3f} |" for name in errors),
            flush=True,
        )
        if args.each_task:
            for name in suites:
                print(f"    {name}:", *(f"{ratio:.3f}" for ratio in np.divide(errors[name], reference[name])))


if __name__ == "__main__":
    main()
