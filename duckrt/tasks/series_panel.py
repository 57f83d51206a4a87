"""A forecast's target in every past window of some entities, as a matrix."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass
class SeriesRows:
    """Forecasts within a panel. Every field has shape [rows]."""

    entity: np.ndarray
    origin: np.ndarray  # the number of windows that the forecast may read
    target: np.ndarray  # the window to predict, an index into `SeriesPanel.times`

    def __len__(self) -> int:
        return len(self.entity)

    def __getitem__(self, selection: np.ndarray | slice) -> "SeriesRows":
        return SeriesRows(self.entity[selection], self.origin[selection], self.target[selection])


@dataclass
class SeriesPanel:
    values: np.ndarray  # [entities, windows]; NaN where the entity did not exist or the target is NULL
    times: np.ndarray  # [windows + steps], the middle of each past window and then of each forecast window
    window_length: float  # the mean, in microseconds
    step_offset: float  # the gap between the last past window and the first forecast window, in windows
    covariates: np.ndarray  # [covariates, entities, windows + steps]
    groups: np.ndarray  # [groupings, entities], the key of each entity's group, or -1

    @property
    def window_count(self) -> int:
        return self.values.shape[1]

    @property
    def step_count(self) -> int:
        return len(self.times) - self.window_count

    @property
    def positions(self) -> np.ndarray:
        """[windows + steps]: the distance from the first window, in windows."""
        indices = np.arange(len(self.times))
        return indices + self.step_offset * (indices >= self.window_count)

    def take_entities(self, entities: np.ndarray | slice) -> "SeriesPanel":
        return replace(
            self, values=self.values[entities], covariates=self.covariates[:, entities], groups=self.groups[:, entities]
        )

    def build_step_rows(self, entities: np.ndarray, steps: np.ndarray) -> SeriesRows:
        """Return forecasts that read all the past windows."""
        origins = np.full(len(entities), self.window_count)
        return SeriesRows(entities, origins, origins + steps - 1)

    def take_previous_cycle(self, values: np.ndarray, rows: SeriesRows, period: float) -> np.ndarray:
        """Return `values` at the latest window before each origin that is whole periods before the target, or NaN."""
        cycle_length = period / self.window_length
        targets = self.positions[rows.target]
        cycle_counts = np.floor((targets - rows.origin + 0.5) / cycle_length) + 1
        windows = np.round(targets - cycle_counts * cycle_length).astype(np.int64).clip(-1, rows.origin - 1)
        return np.where(windows >= 0, values[rows.entity, windows], np.nan)
