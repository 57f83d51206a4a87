"""Fine-tunes the transformer on one task, within a time limit, with early stopping on the latest labels."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, cycle
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from duckrt.common.errors import DuckrtError
from duckrt.common.timestamps import Interval
from duckrt.encoding.encoder import get_encoder_class
from duckrt.heads.estimator import Estimator
from duckrt.heads.factory import fit_estimator
from duckrt.heads.validation import MIN_TRAIN_ROWS, find_validation_start
from duckrt.model.cells import CellType
from duckrt.model.checkpoints import load_model, model_to_bytes
from duckrt.model.examples import Examples
from duckrt.model.losses import compute_losses
from duckrt.model.threads import use_torch_threads
from duckrt.model.transformer import RelationalTransformer
from duckrt.pipeline.database import PreparedDatabase
from duckrt.pipeline.transformer import build_encoding_context
from duckrt.tasks.query import PredictionQuery
from duckrt.tasks.task import Task, TrainingSplit

LEARNING_RATE = 5e-4
LARGE_MODEL_LEARNING_RATE = 1e-5
EMA_DECAY = 0.9
MAX_GRADIENT_NORM = 1.0
# Sizes in elements (cells × d_model), so that a step of a large model fits in memory, and validation is short.
BATCH_ELEMENTS = 2**18
VALIDATION_ELEMENTS = 2**23
TRAIN_ELEMENTS_PER_HALF = 2**27
MIN_VALIDATION_ROWS = 8
BATCHES_PER_CHUNK = 32  # training examples are encoded one chunk at a time
TRAIN_TO_VALIDATION_TIME_RATIO = 8
FINAL_VALIDATION_MARGIN = 2  # training stops when the time left is less than this many validations
EARLY_STOPPING_ROUNDS = 4


@dataclass(frozen=True)
class FinetuningResult:
    weights: bytes | None  # None if the initial weights had the lowest validation loss
    summary: str  # a notice for the user


def finetune_model(database: PreparedDatabase, task: Task, time_limit: Interval) -> FinetuningResult:
    """Train on the final split of `task`."""
    split = task.build_final_split(task.load_labels())
    if len(split.train_rows) < MIN_TRAIN_ROWS:
        raise DuckrtError(
            f"Fine-tuning needs {MIN_TRAIN_ROWS} known values, and there are {len(split.train_rows)}. "
            "Remove `finetune`."
        )
    trainer = _FinetuningLoop(database, task.query, split, time_limit.micros / 1e6)
    with database.workspace.time_stage("finetune"), torch.enable_grad(), contextlib.suppress(_DeadlineExceeded):
        trainer.train()
    return FinetuningResult(trainer.best_weights, _format_summary(trainer.step_count, trainer.validation_losses))


def _format_summary(step_count: int, validation_losses: list[float]) -> str:
    if len(validation_losses) <= 1:
        return "Fine-tuning ran out of time before it could be validated, so the initial weights were kept."
    initial_loss = validation_losses[0]
    best_loss = min(validation_losses)
    if best_loss < initial_loss:
        return (
            f"Fine-tuning for {step_count:,} steps lowered the loss on the latest labels "
            f"from {initial_loss:.4f} to {best_loss:.4f}."
        )
    return f"{step_count:,} steps of fine-tuning did not help on the latest labels, so the initial weights were kept."


def _compute_example_losses(model: RelationalTransformer, examples: Examples) -> Tensor:
    """Return the loss of each example, [examples]."""
    if not get_encoder_class(model.config).predicts_z_score:
        return compute_losses(model, examples)
    labels = torch.as_tensor(examples.label, dtype=torch.float32, device=model.device)
    return F.huber_loss(model.decode(model(examples.cells), CellType.NUMBER)[:, 0], labels, reduction="none")


class _DeadlineExceeded(Exception):
    pass


class _FinetuningLoop:
    def __init__(
        self, database: PreparedDatabase, query: PredictionQuery, split: TrainingSplit, timeout_seconds: float
    ) -> None:
        options = database.plan.options
        self.workspace = database.workspace
        self.query = query
        self.split = split
        self.context = build_encoding_context(database, self.query, split.visibility)
        # `load_model` returns a cached model that other calls share.
        self.model = copy.deepcopy(load_model(options.model, self.query.checkpoint_task, options.device, "float32"))
        self.deadline = time.monotonic() + timeout_seconds
        self.rng = np.random.default_rng(options.seed % 2**64)
        self.step_count = 0
        self.validation_losses: list[float] = []  # the first is that of the initial weights
        self.best_weights: bytes | None = None

    def train(self) -> None:
        validation_start = find_validation_start(self.split.train_rows.time)
        halves = [np.arange(start, validation_start, 2) for start in (0, 1)]
        estimators = []
        for half in halves:
            estimators.append(fit_estimator(self.context, self._take_rows(half), self.query, None))
            self._check_deadline()
        validation_count = max(self._count_rows(estimators[0], VALIDATION_ELEMENTS), MIN_VALIDATION_ROWS)
        latest_indices = self.rng.permutation(np.arange(validation_start, len(self.split.train_rows)))
        validation_examples = self._encode_examples(estimators[0], latest_indices[:validation_count])
        if validation_examples is not None:
            with use_torch_threads(self.workspace.thread_count):
                self._optimize(self._iter_chunks(estimators, halves), validation_examples)

    def _optimize(self, chunks: Iterator[Examples], validation_examples: Examples) -> None:
        """Train until the deadline or early stopping. The moving average of the weights is what is validated."""
        start_time = time.monotonic()
        self._validate(self.model, validation_examples)
        validation_seconds = time.monotonic() - start_time
        last_validation_time = time.monotonic()
        averaged_model = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY))
        averaged_model.update_parameters(self.model)  # the first update copies, so the average starts at these weights
        learning_rate = LARGE_MODEL_LEARNING_RATE if self.model.config.is_large else LEARNING_RATE
        optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate)
        # `cycle` keeps the chunks, so only the first epoch encodes them.
        for batch in chain.from_iterable(map(self._iter_batches, cycle(chunks))):
            optimizer.zero_grad()
            _compute_example_losses(self.model, batch).mean().backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
            optimizer.step()
            averaged_model.update_parameters(self.model)
            self.step_count += 1
            is_last_step = time.monotonic() + FINAL_VALIDATION_MARGIN * validation_seconds > self.deadline
            validation_interval = TRAIN_TO_VALIDATION_TIME_RATIO * validation_seconds
            if is_last_step or time.monotonic() - last_validation_time > validation_interval:
                self._validate(cast(RelationalTransformer, averaged_model.module), validation_examples)
                last_validation_time = time.monotonic()
                rounds_since_best = len(self.validation_losses) - 1 - np.argmin(self.validation_losses)
                if is_last_step or rounds_since_best >= EARLY_STOPPING_ROUNDS:
                    return

    @torch.no_grad()
    def _validate(self, model: RelationalTransformer, examples: Examples) -> None:
        total_loss = sum(float(_compute_example_losses(model, batch).sum()) for batch in self._iter_batches(examples))
        loss = total_loss / len(examples)
        if self.validation_losses and loss < min(self.validation_losses):
            self.best_weights = model_to_bytes(model)
        self.validation_losses.append(loss)

    def _check_deadline(self) -> None:
        self.workspace.check_cancelled()
        if time.monotonic() > self.deadline:
            raise _DeadlineExceeded

    def _take_rows(self, indices: np.ndarray) -> TrainingSplit:
        return replace(self.split.take(indices), query_rows=self.split.query_rows[:0])

    def _encode_examples(self, estimator: Estimator, indices: np.ndarray) -> Examples | None:
        encoded = estimator.encode_training_examples(self.context, self._take_rows(np.sort(indices)))
        if encoded is None:
            return None
        cells, labels = encoded
        return Examples(cells, labels, np.ones(len(labels)))

    def _count_rows(self, estimator: Estimator, element_count: int) -> int:
        """Return the number of training rows whose examples have `element_count` elements in total."""
        _, scalar_context = estimator.get_scalar_estimator(self.context)
        cells_per_row = scalar_context.max_cells * estimator.count_training_examples_per_row(self.context)
        return max(element_count // (cells_per_row * self.model.config.d_model), 1)

    def _iter_chunks(self, estimators: list[Estimator], halves: list[np.ndarray]) -> Iterator[Examples]:
        """Encode each half with the other half's estimator, since in-sample target statistics are overfitted."""
        chunk_size = self._count_rows(estimators[0], BATCH_ELEMENTS * BATCHES_PER_CHUNK)
        max_half_size = self._count_rows(estimators[0], TRAIN_ELEMENTS_PER_HALF)
        shuffled_halves = [self.rng.permutation(half[-max_half_size:]) for half in halves]
        for start in range(0, max(map(len, shuffled_halves)), chunk_size):
            for estimator, half in zip(estimators, reversed(shuffled_halves), strict=True):
                indices = half[start : start + chunk_size]
                if len(indices) and (examples := self._encode_examples(estimator, indices)):
                    yield examples

    def _iter_batches(self, examples: Examples) -> Iterator[Examples]:
        element_count = int(examples.cells.context_sizes.sum()) * self.model.config.d_model
        batch_count = min(math.ceil(element_count / BATCH_ELEMENTS), len(examples))
        for indices in np.array_split(self.rng.permutation(len(examples)), batch_count):
            self._check_deadline()
            yield examples.take(indices)
