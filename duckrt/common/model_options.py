"""The arguments that select the model and configure its contexts."""

from dataclasses import dataclass
from typing import Protocol

from duckrt.common.errors import DuckrtError

MIN_CELLS = 32
MIN_RTJ_CELLS = 256
MAX_CELLS = 8192

# The arguments that apply only to checkpoints with RT-J's cell style.
RTJ_ARGUMENTS = ("local_cells", "width", "recency", "samples")
REQUIRES_RTJ_REASON = "on this model, only on one that reads RT-J's contexts, like model := 'stanford-star/rt-j'"


class CheckpointConfig(Protocol):
    """The fields of `ModelConfig` that constrain the options."""

    @property
    def cells(self) -> int: ...

    @property
    def cell_style(self) -> str: ...


@dataclass(frozen=True)
class ModelOptions:
    """Each field but the last holds the SQL argument of the same name."""

    model: str = "base"
    head: str = "auto"
    cells: int | None = None  # None for the checkpoint's default
    seed: int = 0
    device: str | None = None
    level: float = 0.8
    precision: str = "auto"
    local_cells: int = 256
    width: int = 32
    recency: bool = True
    samples: int = 1
    rtj_arguments: tuple[str, ...] = ()  # the RTJ_ARGUMENTS that the call passed explicitly

    def validate(self, config: CheckpointConfig) -> None:
        """Check the options against `config`. The planner cannot, since reading a config may need a download."""
        cell_count = self.cells or config.cells
        if config.cell_style != "rt-j":
            if self.rtj_arguments:
                raise DuckrtError(f"`{self.rtj_arguments[0]}` has no effect {REQUIRES_RTJ_REASON}. Remove it.")
        elif self.cells and cell_count < MIN_RTJ_CELLS:
            raise DuckrtError(
                f"cells := {cell_count} is too few for model '{self.model}'. Use from {MIN_RTJ_CELLS} to {MAX_CELLS:,}."
            )
        elif "local_cells" in self.rtj_arguments and self.local_cells > cell_count:
            raise DuckrtError(
                f"local_cells := {self.local_cells} is more than the context's {cell_count:,} cells. "
                "Lower it, or raise `cells`."
            )
