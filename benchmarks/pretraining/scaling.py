"""Plots held-out loss against the number of synthetic databases trained on, with a power-law fit."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import curve_fit

from benchmarks.pretraining.ablations import BRIEF_BATCH_SIZE, build_training_parser, train_variant
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.corpus import Corpus
from duckrt.pretraining.shards import list_shards
from duckrt.pretraining.trainer import compute_validation_loss

COUNTS = np.array([3, 8, 20, 55, 150])


def evaluate_power_law(count: np.ndarray, floor: float, size: float, exponent: float) -> np.ndarray:
    return floor + size * count**-exponent


def main() -> None:
    parser = build_training_parser("scaling", __doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/benchmarks/scaling.png"))
    args = parser.parse_args()
    if not args.examples:
        parser.error("--examples is required")
    config = TrainingConfig(steps=args.steps, save_every=args.steps, batch=BRIEF_BATCH_SIZE, panels=0)
    shards = list_shards([], config)
    held_out = Corpus.from_shards(shards, args.examples, config).held_out["synthetic"]
    train_shards = [shard for shard in shards if not shard.is_held_out(config)]
    losses = [
        compute_validation_loss(
            train_variant(Corpus.from_shards(train_shards[:n], args.examples, config), config), held_out
        )
        for n in COUNTS
    ]
    parameters, _ = curve_fit(evaluate_power_law, COUNTS, losses, (min(losses), 1, 1), maxfev=10_000)
    fit = "{:.3f} + {:.2f} n^-{:.2f}".format(*parameters)
    print(dict(zip(COUNTS.tolist(), np.round(losses, 4).tolist(), strict=True)), fit)
    figure = Figure((5.5, 3.4), layout="tight")
    counts = np.geomspace(COUNTS[0], COUNTS[-1])
    axes = figure.add_subplot(xscale="log", xlabel="Synthetic databases, n", ylabel="Held-out loss")
    axes.plot(COUNTS, losses, "o", label=f"{args.steps:,} steps each")
    axes.plot(counts, evaluate_power_law(counts, *parameters), label=fit)
    axes.legend()
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
