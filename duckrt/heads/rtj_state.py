"""The fitted state that only RT-J checkpoints need."""

from dataclasses import dataclass, field

from duckrt.encoding.context import EncodingContext
from duckrt.encoding.rtj.calibration import RtjCalibration
from duckrt.encoding.rtj.statistics import DatabaseStatistics

# A CPU needs seconds for a thousand cells, so few labeled rows are encoded for calibration.
CALIBRATION_CELLS = 2**16
MIN_CALIBRATION_ROWS = 16


def get_calibration_row_count(context: EncodingContext) -> int:
    return max(CALIBRATION_CELLS // (context.max_cells * context.options.samples), MIN_CALIBRATION_ROWS)


@dataclass
class RtjState:
    statistics: DatabaseStatistics
    calibration: RtjCalibration = field(default_factory=RtjCalibration)
