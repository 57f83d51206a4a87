"""(row, candidate) pairs, and the specification of each column of their feature matrix."""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from duckrt.common.sorted_keys import pack_keys, unpack_keys
from duckrt.heads.candidates.sources import CandidateSource


class CandidateStatistic(Enum):
    # From the class scorer.
    CLASS_SCORE = auto()  # the class prior plus all component scores
    CLASS_MARGIN = auto()  # CLASS_SCORE minus the row's highest
    COMPONENT_SCORE = auto()  # the class prior plus one component's score
    # Over the interactions of the row's owner.
    COUNT = auto()
    SHARE = auto()
    FAST_DECAY_COUNT = auto()
    SLOW_DECAY_COUNT = auto()
    OCCASION_DECAY_COUNT = auto()
    RECENCY = auto()
    MEAN_GAP = auto()
    COOCCURRENCE = auto()
    # Over the interactions of all owners.
    GLOBAL_SHARE = auto()
    GLOBAL_TREND = auto()
    GLOBAL_RECENCY = auto()
    # Of the candidate's own row.
    ITEM_AGE = auto()
    # See TREE_ONLY_STATISTICS.
    OWNER_TOTAL = auto()  # the number of the owner's interactions, with any candidate
    ROW_FEATURE = auto()  # one of the class scorer's numeric features
    CLASS_INDEX = auto()


GLOBAL_STATISTICS = (
    CandidateStatistic.GLOBAL_SHARE,
    CandidateStatistic.GLOBAL_TREND,
    CandidateStatistic.GLOBAL_RECENCY,
)
# These are informative only in interaction with another feature, so the additive model does not read them.
TREE_ONLY_STATISTICS = (
    CandidateStatistic.OWNER_TOTAL,
    CandidateStatistic.ROW_FEATURE,
    CandidateStatistic.CLASS_INDEX,
)


@dataclass(frozen=True)
class CandidateFeature:
    statistic: CandidateStatistic
    source: CandidateSource | None = None  # for statistics of interactions
    window: float | None = None  # for GLOBAL_SHARE, in time units
    component_index: int | None = None  # for COMPONENT_SCORE


@dataclass
class CandidatePairs:
    """The candidates of a batch of rows, sorted by row and then candidate."""

    row_offset: int  # the index of the batch's first row among all query rows
    row_count: int
    row: np.ndarray  # [pairs], relative to `row_offset`
    candidate: np.ndarray  # [pairs]
    features: np.ndarray  # [pairs, features]
    feature_specs: list[CandidateFeature]  # [features]; those in TREE_ONLY_STATISTICS come last

    @property
    def query_index(self) -> np.ndarray:
        return self.row + self.row_offset

    @property
    def keys(self) -> np.ndarray:
        """Sorted (query index, candidate) keys."""
        return pack_keys(self.query_index, self.candidate)

    @classmethod
    def concatenate(cls, batches: list["CandidatePairs"]) -> "CandidatePairs":
        row, candidate = unpack_keys(np.concatenate([batch.keys for batch in batches]))
        features = np.concatenate([batch.features for batch in batches])
        row_count = sum(batch.row_count for batch in batches)
        return cls(0, row_count, row, candidate, features, batches[0].feature_specs)

    def find_features(self, *statistics: CandidateStatistic) -> list[int]:
        """The indices of the feature columns that hold any of `statistics`."""
        return [index for index, spec in enumerate(self.feature_specs) if spec.statistic in statistics]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, selection: np.ndarray | slice) -> "CandidatePairs":
        return replace(
            self, row=self.row[selection], candidate=self.candidate[selection], features=self.features[selection]
        )
