"""Converts the attributions of each step's hazard to those of the cumulative probability."""

from dataclasses import replace

import numpy as np

from duckrt.attribution.explanation import Explanation
from duckrt.tasks.hazards import accumulate_hazards


def accumulate_explanation(explanation: Explanation, step_count: int) -> Explanation:
    """`explanation` must hold all `step_count` steps of each entity, in order.

    With hazards h and baseline hazards b, the difference of the cumulative probabilities telescopes to
    D[k] = (1 - b[k]) × D[k - 1] + (h[k] - b[k]) × survival[k - 1]. That is linear in h - b, so effects still add up.
    """
    baseline_hazards = explanation.baseline.reshape(-1, step_count)  # [entities, steps]
    probabilities = accumulate_hazards(explanation.score.reshape(-1, step_count))

    def accumulate_effects(hazard_effects: np.ndarray) -> np.ndarray:
        effects = hazard_effects.reshape(-1, step_count).astype(np.float64)
        for index in range(1, step_count):
            effects[:, index] *= 1 - probabilities[:, index - 1]
            effects[:, index] += (1 - baseline_hazards[:, index]) * effects[:, index - 1]
        return effects.ravel()

    return replace(
        explanation,
        predictions={"query_index": explanation.predictions["query_index"], "probability": probabilities.ravel()},
        score=probabilities.ravel(),
        baseline=accumulate_hazards(baseline_hazards).ravel(),
        attributions=[
            replace(attribution, effects=accumulate_effects(attribution.effects))
            for attribution in explanation.attributions
        ],
    )
