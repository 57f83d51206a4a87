"""The settings of a pretraining run. The defaults produced the built-in model."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from duckrt.common.errors import DuckrtError, format_suggestion
from duckrt.model.channels import HISTORY_VALUE_WIDTH, QUANTILE_LEVELS, ROLE_COUNT, Role
from duckrt.model.config import ModelConfig

MIN_WIDTH = HISTORY_VALUE_WIDTH
MIN_COLUMN_CELLS = 2
FEATURE_CELLS = 6

_SETTINGS_ALLOWING_ZERO = (
    "synthetic",
    "synthetic_only",
    "panels",
    "real_share",
    "panel_share",
    "masked_share",
    "quirk_share",
    "value_noise",
    "dropout",
    "prior",
    "averaging",
    "seed",
)


@dataclass(frozen=True)
class TrainingConfig:
    """The field names are the public names of the settings."""

    blocks: int = 2
    width: int = 32
    final_width: int = 256  # of the last feed-forward layer, which only the target cell passes through
    heads: int = 2
    cells: int = 32
    synthetic: int = 160  # number of synthetic databases
    panels: int = 6000  # number of synthetic panels of series, which need no database
    draws: int = 11  # number of random subsamples of each real database
    questions: int = 2  # calls mined from each synthetic database or subsample; a forecast has several targets
    cut_rows: int = 30_000  # rows in each subsample
    held_out_every: int = 16  # one shard in this many is held out for validation
    steps: int = 4000
    batch: int = 512
    rate: float = 0.006  # peak learning rate
    synthetic_only: float = 0.1  # initial fraction of steps without real data
    real_share: float = 0.2  # fraction of each later batch that is real data
    panel_share: float = 0.55  # fraction of each batch that is panels
    masked_share: float = 0.03  # fraction of contexts whose target is a masked column value, not the label
    quirk_share: float = 0.4  # fraction of contexts with peers that get an interaction effect
    value_noise: float = 0.4  # standard deviation of the noise on channels that would identify a task
    dropout: float = 0.5  # fraction of contexts that lose their events and column values
    prior: float = 1.0  # weight of the penalty on deviating from an additive model that had many labels
    averaging: float = 0.998  # decay of the exponential moving average of the weights
    save_every: int = 1000
    seed: int = 0

    @property
    def model(self) -> ModelConfig:
        return ModelConfig(
            self.blocks,
            self.width,
            num_heads=self.heads,
            d_ff=2 * self.width,
            cell_style="evidence",
            value_width=HISTORY_VALUE_WIDTH,
            number_outputs=len(QUANTILE_LEVELS),
            roles=ROLE_COUNT,
            booleans=True,
            cells=self.cells,
            shortcut=int(Role.ADDITIVE_SCORE),
            final_d_ff=self.final_width,
            min_column_cells=MIN_COLUMN_CELLS,
            feature_cells=FEATURE_CELLS,
            reads_history=True,
            reads_names=False,
        )

    def to_yaml(self) -> str:
        return yaml.safe_dump(asdict(self), sort_keys=False)


def read_training_config(path: Path | None, overrides: list[str]) -> TrainingConfig:
    """Read the YAML file at `path`, if any, and apply the `name=value` pairs in `overrides`."""
    try:
        settings = (yaml.safe_load(path.read_text(encoding="utf-8")) if path else None) or {}
        for override in overrides:
            name, _, text = override.partition("=")
            settings |= {name: yaml.safe_load(text)}
        if not isinstance(settings, dict):
            raise TypeError(f"'{path}' does not contain a mapping")
    except (OSError, TypeError, yaml.YAMLError) as error:
        raise DuckrtError(f"The settings cannot be read: {error}. Give lines like 'steps: 1000'.") from None
    config = TrainingConfig(**{name: _parse_setting(name, value) for name, value in settings.items()})
    if config.width < MIN_WIDTH:
        raise DuckrtError(f"width = {config.width} is too small. It must be at least {MIN_WIDTH}.")
    if config.width % config.heads:
        raise DuckrtError(f"width = {config.width} must be a multiple of heads = {config.heads}.")
    if config.real_share + config.panel_share > 1:
        raise DuckrtError(f"real_share = {config.real_share} plus panel_share = {config.panel_share} exceeds 1.")
    return config


def _parse_setting(name: str, value: Any) -> Any:
    """Validate the YAML `value` of the setting `name`, and return it as a number."""
    defaults = {field.name: field.default for field in fields(TrainingConfig)}
    if name not in defaults:
        raise DuckrtError(f"There is no setting '{name}'. {format_suggestion(str(name), defaults)}")
    default = defaults[name]
    number = value
    if isinstance(value, str) and isinstance(default, float):
        # PyYAML implements YAML 1.1, in which 1e-3 is a string: a float needs a decimal point and a signed exponent.
        with suppress(ValueError):
            number = float(value)
    allows_zero = name in _SETTINGS_ALLOWING_ZERO
    is_number = type(number) in (int, type(default)) and math.isfinite(number)
    if not is_number or number < 0 or (number == 0 and not allows_zero):
        expected = f"{'non-negative' if allows_zero else 'positive'} {'integer' if type(default) is int else 'number'}"
        raise DuckrtError(f"The setting {name} is {value!r}. It must be a {expected}, like {default}.")
    return number
