"""The runtime of a dbt invocation, which predicts nothing under `--empty`."""

import re

from dbt.adapters.events.logging import AdapterLogger
from dbt.flags import get_flags

from duckrt.dbt.catalog import ProjectCatalog
from duckrt.planner.plan import CallPlan
from duckrt.runtime.service import CatalogReader, Service

# How `--empty` renders a ref() or source() that has no `.render()`, as it appears in a JSON string.
_EMPTY_RELATION_PATTERN = re.compile(r'\(select \* from ((?:[^"\\]|\\.)+?) where false limit 0\)')

_logger = AdapterLogger("duckrt")


def _is_empty_run() -> bool:
    return bool(getattr(get_flags(), "EMPTY", False))


class ProjectService(Service):
    def __init__(self, read_catalog: CatalogReader) -> None:
        super().__init__(read_catalog, lambda text: _logger.warning("{}", text), ProjectCatalog)

    def generate_statement(self, payload: str) -> str:
        if _is_empty_run():
            payload = _EMPTY_RELATION_PATTERN.sub(r"\1", payload)
        return super().generate_statement(payload)

    def build_statement(self, plan: CallPlan) -> str:
        """Under `--empty`, the arguments are checked and the columns are created, but the call never starts."""
        statement = super().build_statement(plan)
        return f"FROM ({statement}) LIMIT 0" if _is_empty_run() else statement
