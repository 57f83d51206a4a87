"""Computes the axes of the report's plots. The template draws them as SVG."""

from dataclasses import dataclass

import numpy as np

# The edges of the plot area, in a 440 by 270 view box.
LEFT = 58
RIGHT = 428
TOP = 20
BOTTOM = 226
LINE_MARGIN = 14  # between the edges and the ends of a line chart

TARGET_TICK_COUNT = 5
STEP_FACTORS = (1, 2, 2.5, 5, 10)  # the tick step is one of these times a power of ten
STEP_TOLERANCE = 0.999  # so that a rounding error does not select the next larger step


@dataclass
class Axis:
    ticks: np.ndarray  # (tick_count,) in data units, ascending
    start: float  # the SVG coordinate of the first tick
    end: float  # the SVG coordinate of the last tick

    @classmethod
    def from_values(cls, values: np.ndarray, start: float, end: float) -> "Axis":
        """Choose round ticks that cover `values`."""
        low = float(values.min())
        high = float(values.max())
        min_step = ((high - low) or abs(high) or 1.0) / TARGET_TICK_COUNT
        magnitude = 10.0 ** np.floor(np.log10(min_step))
        step = next(magnitude * factor for factor in STEP_FACTORS if magnitude * factor >= min_step * STEP_TOLERANCE)
        first_index = np.floor(low / step)
        last_index = max(np.ceil(high / step), first_index + 1)
        ticks = np.arange(first_index, last_index + 1) * step + 0.0  # adding 0.0 turns -0.0 into 0.0
        return cls(ticks, start, end)

    def to_coordinate(self, value: float) -> float:
        return round(float(np.interp(value, self.ticks[[0, -1]], [self.start, self.end])), 1)


def build_x_axis(values: np.ndarray) -> Axis:
    return Axis.from_values(values, LEFT, RIGHT)


def build_y_axis(values: np.ndarray) -> Axis:
    return Axis.from_values(values, BOTTOM, TOP)
