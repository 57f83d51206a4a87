"""All examples of a run in memory, and the sampling of training batches from them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.model.examples import Examples
from duckrt.pretraining.augmentation import add_peer_interaction_effects, add_task_noise, drop_table_cells
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.masking import mask_values
from duckrt.pretraining.shards import Shard, ShardKind, read_shards


@dataclass
class Corpus:
    pools: dict[ShardKind, Examples]  # both omit the kinds that have no examples
    held_out: dict[str, Examples]

    @classmethod
    def from_shards(cls, shards: list[Shard], directory: Path, config: TrainingConfig) -> "Corpus":
        def read_split(is_held_out: bool) -> dict[ShardKind, Examples]:
            selected = [shard for shard in shards if shard.is_held_out(config) == is_held_out]
            pools = {
                kind: read_shards([shard for shard in selected if shard.kind is kind], directory) for kind in ShardKind
            }
            return {kind: examples for kind, examples in pools.items() if examples}

        held_out = {str(kind): examples for kind, examples in read_split(is_held_out=True).items()}
        corpus = cls(read_split(is_held_out=False), held_out)
        if not corpus.pools:
            raise DuckrtError(
                f"No task was mined into '{directory}'. "
                "Mine databases with declared keys, or with the setting synthetic above 0."
            )
        return corpus

    def sample_batch(self, step: int, rank: int, config: TrainingConfig) -> Examples:
        """Sample and augment a batch. It depends only on the arguments, so a resumed run gets the same batches."""
        rng = np.random.default_rng([config.seed, step, rank])
        counts = self._count_examples(step, config)
        parts = [
            pool.take(rng.integers(len(pool), size=counts[kind])) for kind, pool in self.pools.items() if counts[kind]
        ]
        batch = Examples.concatenate(parts)
        add_task_noise(batch.cells, config.value_noise, rng)
        has_planted_effect = add_peer_interaction_effects(batch, config.quirk_share, rng)
        masked = mask_values(batch, round(config.batch * config.masked_share), rng)
        drop_table_cells(masked, config.dropout, rng)
        return replace(masked, has_planted_effect=has_planted_effect)

    def _count_examples(self, step: int, config: TrainingConfig) -> dict[ShardKind, int]:
        """Return the number of examples from each pool in the batch of `step`. They sum to `config.batch`."""
        real_share = config.real_share * (step >= config.synthetic_only * config.steps)
        counts = {
            ShardKind.REAL: round(config.batch * real_share),
            ShardKind.PANELS: int(config.batch * config.panel_share),
        }
        counts = {kind: counts.get(kind, 0) for kind in self.pools}
        # The first of these pools that exists fills the rest of the batch.
        kind = next(kind for kind in (ShardKind.SYNTHETIC, ShardKind.REAL, ShardKind.PANELS) if kind in self.pools)
        counts[kind] += config.batch - sum(counts.values())
        return counts
