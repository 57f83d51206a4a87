"""Contexts with labels, for pretraining and fine-tuning. Imports no torch, so that mining workers start quickly."""

from dataclasses import dataclass, fields

import numpy as np
from safetensors.numpy import load, save

from duckrt.model.cells import Cells


@dataclass
class Examples:
    cells: Cells  # B contexts
    label: np.ndarray  # [B] 0 or 1, or a standardized number
    weight: np.ndarray  # [B] the weight of each context in the loss

    def __len__(self) -> int:
        return len(self.label)

    def take(self, indices: np.ndarray) -> "Examples":
        return Examples(self.cells.take(indices), self.label[indices], self.weight[indices])

    @staticmethod
    def concatenate(parts: list["Examples"]) -> "Examples":
        return Examples(
            cells=Cells.concatenate([part.cells for part in parts]),
            label=np.concatenate([part.label for part in parts]),
            weight=np.concatenate([part.weight for part in parts]),
        )

    def to_bytes(self) -> bytes:
        """Serialize as safetensors. The keys are the field names, so cached shards depend on them."""
        arrays = {field.name: getattr(self.cells, field.name) for field in fields(Cells)}
        arrays |= {"label": self.label, "weight": self.weight}
        return save({name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Examples":
        arrays = load(data)
        label = arrays.pop("label")
        weight = arrays.pop("weight")
        return cls(Cells(**arrays), label, weight)


@dataclass
class MaskedExamples(Examples):
    """Examples in which the target of some contexts is a masked column value, which can be text."""

    embeddings: np.ndarray  # [text targets, d_text], in the order of the contexts
    has_planted_effect: np.ndarray | bool = False  # [B] whether an augmentation has changed the context's label
