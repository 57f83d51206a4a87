"""Trains the network that sets the additive model's priors, on tasks mined from real databases.

The gradient passes through the additive model's own fit, so the loss is its error on later rows.
"""

import argparse
import json
import logging
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import duckrt
from duckrt.encoding.context import EncodingContext
from duckrt.encoding.extractor import FeatureExtractor
from duckrt.features import additive
from duckrt.features.basis import KnotPositions
from duckrt.features.prior_network import FADE_ROW_COUNTS, PARAMETERS_PATH, PriorInputs, build_prior_inputs, run_network
from duckrt.features.target import TargetDistribution
from duckrt.features.traits import encode_traits
from duckrt.pretraining.config import TrainingConfig
from duckrt.pretraining.shards import list_shards, write_missing_shards
from duckrt.pretraining.sources import find_databases
from duckrt.tasks.task import TrainingSplit

MIN_TRAIN_ROWS = 25
MIN_TEST_CLASS_ROWS = 5
HIDDEN_WIDTH = 24
BATCH_SIZE = 6
LEARNING_RATE = 4e-3
WARMUP_STEPS = 20
WEIGHT_DECAY = 0.2
NEWTON_STEPS = 6
MAX_LOGIT_CHANGE = 3.0
LOSS_FLOOR = 0.04  # keeps tasks that are almost solved from dominating the logarithm of the loss
ROBUST_LOSS_SCALE = 0.3

Parameters = dict[str, torch.Tensor]


@dataclass
class Episode:
    """One fit and its test rows."""

    inputs: PriorInputs
    terms: torch.Tensor  # [terms, train rows + test rows], in float16
    train_labels: torch.Tensor
    test_labels: torch.Tensor
    test_weights: torch.Tensor
    is_binary: bool
    baseline_loss: float = 0.0  # without the network


def build_episode(
    terms: np.ndarray,
    labels: np.ndarray,
    target: TargetDistribution,
    priors: np.ndarray,
    traits: np.ndarray,
    baseline_scores: np.ndarray,
) -> Episode:
    """`terms` and `labels` hold the training rows, then the test rows. `baseline_scores` is [test rows]."""
    count = target.row_count
    inputs = build_prior_inputs(terms[..., :count], labels[:count], target.is_binary, priors, traits)
    weights = target.compute_error_weights(baseline_scores)
    episode = Episode(
        PriorInputs(*(torch.tensor(values).float() for values in astuple(inputs))),
        torch.tensor(terms).flatten(0, 1).half(),
        torch.tensor(labels[:count]).float(),
        torch.tensor(labels[count:]).float(),
        torch.tensor(weights).float(),
        target.is_binary,
    )
    episode.baseline_loss = float(compute_loss(episode, torch.tensor(baseline_scores).float()))
    return episode


def mine_episodes(databases: list[Path], draws: int) -> list[Episode]:
    episodes = []

    def add_episode(context: EncodingContext, split: TrainingSplit, test: pa.ChunkedArray, is_binary: bool) -> None:
        test_labels = context.encode_labels(test)
        has_variation = (test_labels != np.median(test_labels)).sum() >= MIN_TEST_CLASS_ROWS
        if not (has_variation and MIN_TRAIN_ROWS <= len(split.train_rows) < FADE_ROW_COUNTS[1]):
            return
        extractor, features = FeatureExtractor.fit(context, split, is_binary)
        if not extractor.features:
            return
        target = extractor.target
        labels = np.append(context.encode_labels(split.labels), test_labels)
        labels = labels if is_binary else target.standardize(labels)
        test_features = extractor.transform(context, split.query_rows)
        main_effects = additive.MainEffectTerms(features, extractor.priors)
        positions = KnotPositions(np.vstack([features, test_features]), main_effects.knots)
        terms = main_effects.evaluate_first_stage_terms(positions)
        traits = encode_traits([feature.spec for feature in extractor.features], context.visibility.entity_depth)
        baseline, _ = additive.AdditiveModel.fit(features, labels[: len(features)], is_binary, extractor.priors)
        baseline_scores = baseline.predict_scores(test_features)
        episodes.append(build_episode(terms, labels, target, extractor.priors, traits, baseline_scores))

    config = TrainingConfig(draws=draws, synthetic=0, panels=0)
    model_directory = Path(duckrt.__file__).parent / "model" / "base"
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("duckrt.pretraining.examples._encode_examples", add_episode),
    ):
        write_missing_shards(list_shards(databases, config), Path(directory), config, model_directory, 1)
    return episodes


def solve_weighted_ridge(design: torch.Tensor, responses: torch.Tensor, row_weights: torch.Tensor) -> torch.Tensor:
    """Fit `design` [terms, rows] with unit penalties, in the smaller of the primal and the dual form."""
    scaled = design * row_weights.sqrt()
    responses = responses * row_weights.sqrt()
    if design.shape[1] < len(design):
        return scaled @ torch.linalg.solve(scaled.T @ scaled + torch.eye(design.shape[1]), responses)
    return torch.linalg.solve(scaled @ scaled.T + torch.eye(len(design)), scaled @ responses)


def predict_test_scores(parameters: Parameters, episode: Episode) -> torch.Tensor:
    """A differentiable version of the first stage of `AdditiveModel.fit`."""
    terms = episode.terms.float()
    labels = episode.train_labels
    count = len(labels)
    means, log_factors, log_totals = run_network(parameters, episode.inputs)
    relevances = episode.inputs.relevances * log_factors.exp() * torch.tensor(additive.FIRST_STAGE_BASIS_PRIORS).float()
    scales, selected = relevances.ravel().topk(min(additive.MAX_FIRST_STAGE_TERMS, len(terms)))
    scales = scales / (scales.norm() + 1e-12) * log_totals[0].exp()
    prior_scores = means.ravel() @ terms
    score_scale = additive.PRIOR_SCORE_SCALE * log_totals[1].exp()
    penalty = additive.RIDGE_PENALTY * (additive.LOGISTIC_PENALTY_FACTOR if episode.is_binary else 1)
    design = torch.cat([score_scale * prior_scores[None], scales[:, None] * terms[selected]]) / penalty**0.5
    design = torch.cat([torch.full_like(design[:1], additive.INTERCEPT_PENALTY**-0.5), design])
    row_weights = torch.tensor(additive.compute_recency_weights(count)).float()

    def fit_scores(responses: torch.Tensor, precisions: torch.Tensor) -> torch.Tensor:
        weights = solve_weighted_ridge(design[:, :count], responses - prior_scores[:count], precisions)
        return prior_scores + weights @ design

    def take_newton_step(logits: torch.Tensor) -> torch.Tensor:
        probabilities = logits.sigmoid()
        curvatures = probabilities * (1 - probabilities) + additive.MIN_CURVATURE
        return fit_scores(logits + (labels - probabilities) / curvatures, row_weights * curvatures)

    if not episode.is_binary:
        return fit_scores(labels, row_weights)[count:]
    logits = labels.mean().logit().expand(count)
    with torch.no_grad():  # at the optimum, the last step alone has the gradient
        for _ in range(NEWTON_STEPS - 1):
            step = take_newton_step(logits)[:count] - logits
            logits = logits + step * (MAX_LOGIT_CHANGE / step.abs().max()).clamp(max=1)
    return take_newton_step(logits)[count:]


def compute_loss(episode: Episode, scores: torch.Tensor) -> torch.Tensor:
    """The mean logarithm of two errors: log loss and a smoothed 1 - AUROC, or the RMSE and the MAE."""
    labels = episode.test_labels
    if episode.is_binary:
        margins = (scores[labels > 0][:, None] - scores[labels == 0]) / (scores.std() + 1e-3)
        errors = [binary_cross_entropy_with_logits(scores, labels), torch.sigmoid(-6 * margins).mean()]
    else:
        residuals = scores - labels
        squared_error = (episode.test_weights * residuals**2).mean()
        errors = [(squared_error + LOSS_FLOOR).sqrt(), (episode.test_weights * residuals.abs()).mean()]
    return (torch.stack(errors) + LOSS_FLOOR).log().mean()


def compute_regret(parameters: Parameters, episode: Episode) -> torch.Tensor:
    return compute_loss(episode, predict_test_scores(parameters, episode)) - episode.baseline_loss


def create_parameters(inputs: PriorInputs) -> Parameters:
    """The outputs start near zero, which gives the priors of a fit without the network."""
    output_count = 1 + inputs.directions.shape[2]
    parameters = {
        "feature_weights": 0.1 * torch.randn(inputs.features.shape[1], HIDDEN_WIDTH),
        "task_weights": 0.1 * torch.randn(len(inputs.task), HIDDEN_WIDTH),
        "term_weights": 0.2 * torch.randn(inputs.terms.shape[2], HIDDEN_WIDTH),
        "basis_biases": 0.2 * torch.randn(inputs.terms.shape[1], HIDDEN_WIDTH),
        "output_weights": 0.005 * torch.randn(HIDDEN_WIDTH, output_count),
        "output_biases": torch.zeros(output_count),
        "scale_weights": torch.zeros(len(inputs.task), 2),
    }
    return {name: values.requires_grad_() for name, values in parameters.items()}


def train_parameters(episodes: list[Episode], step_count: int) -> Parameters:
    torch.manual_seed(0)
    parameters = create_parameters(episodes[0].inputs)
    optimizer = torch.optim.AdamW(parameters.values(), weight_decay=WEIGHT_DECAY, foreach=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / WARMUP_STEPS, 2 * (1 - step / step_count))
        for index in torch.randint(len(episodes), (BATCH_SIZE,)).tolist():
            regret = compute_regret(parameters, episodes[index])
            (ROBUST_LOSS_SCALE * torch.asinh(regret / ROBUST_LOSS_SCALE)).backward()
        if torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return parameters


def write_parameters(parameters: Parameters, path: Path) -> None:
    lines = [
        f'"{name}": {json.dumps(values.detach().double().numpy().round(4).tolist())}'
        for name, values in parameters.items()
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretraining.prior_network", description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="the databases to train on")
    parser.add_argument("--draws", type=int, default=8, help="subsamples of each database")
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--out", type=Path, default=PARAMETERS_PATH)
    args = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    episodes = mine_episodes(find_databases(args.data), args.draws)
    parameters = train_parameters(episodes, args.steps)
    write_parameters(parameters, args.out)
    with torch.no_grad():
        regret = np.mean([float(compute_regret(parameters, episode)) for episode in episodes])
    print(f"{len(episodes)} fits, training loss against no network: {np.exp(regret):.3f}")


if __name__ == "__main__":
    main()
