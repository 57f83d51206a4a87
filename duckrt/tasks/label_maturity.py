"""How long a forecast's label stays incomplete after its window, as rows arrive late or cells are written later.

All labels of a window wait for the same delay. Releasing each as soon as it is complete would leave the latest windows
with only the entities that have few events or quick outcomes.
"""

from dataclasses import dataclass

from duckrt.common.sql_text import build_union_all, join_with_commas
from duckrt.common.timestamps import format_duration
from duckrt.common.workspace import Workspace
from duckrt.tasks.event_ranges import OwnedEvents
from duckrt.tasks.events import EventSource

# The delay is the longest one observed, unless that is an outlier or leaves too little history to learn from.
DELAY_QUANTILE = 0.99
MAX_DELAY_TO_QUANTILE_RATIO = 1.5
MAX_HISTORY_FRACTION = 0.5
MIN_HORIZON_FRACTION = 0.02  # a shorter delay affects too few of a window's events to wait for
# If more labels than this have a row that is still open after the delay, then staying open is an outcome, as it is for
# an order that is never returned. Otherwise those labels are unknown.
MAX_UNKNOWN_FRACTION = 0.1


@dataclass(frozen=True)
class LabelMaturity:
    delay: int  # in microseconds after the end of the window
    known_by: int  # labels read cells as they stood at this time


def estimate_label_maturity(
    workspace: Workspace, sources: list[EventSource], cutoff_time: int, horizon_micros: int
) -> LabelMaturity | None:
    """Return None if the labels are complete when their windows end. Nothing after `cutoff_time` is read."""
    delayed_sources = [source for source in sources if source.is_delayed]
    if not delayed_sources:
        return None
    delays_sql = build_union_all(
        f"SELECT event_at, known_at - event_at AS delay FROM ({OwnedEvents(source, cutoff_time).build_events_sql()})"
        for source in delayed_sources
    )
    max_delay, high_delay, first_time = workspace.fetch_row(
        f"SELECT max(delay), quantile_disc(delay, {DELAY_QUANTILE}) FILTER (delay > 0), min(event_at) "
        f"FROM ({delays_sql})"
    )
    if not max_delay or max_delay < MIN_HORIZON_FRACTION * horizon_micros:
        return LabelMaturity(0, cutoff_time)
    limits = (MAX_DELAY_TO_QUANTILE_RATIO * high_delay, MAX_HISTORY_FRACTION * (cutoff_time - first_time))
    return LabelMaturity(int(min(max_delay, *limits)), cutoff_time)


def format_maturity_notice(sources: list[EventSource], maturity: LabelMaturity) -> str:
    names = dict.fromkeys(name for source in sources for name in source.list_delayed_names())
    return (
        f"A label counts as known {format_duration(maturity.delay)} after its window ends, since "
        f"{join_with_commas(names)} can be written that much later. More recent windows are excluded from training."
    )
