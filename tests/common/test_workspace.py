from contextlib import closing

import pytest

from duckrt.common.errors import ResourceError
from duckrt.common.workspace import Workspace


def test_allocated_tables_are_independent():
    with closing(Workspace(1, "100MB")) as workspace:
        first_name = workspace.allocate_table_name("labels")
        second_name = workspace.allocate_table_name("labels")
        workspace.create_table(first_name, "SELECT 1")
        workspace.create_table(second_name, "SELECT 2")
        workspace.drop_table(first_name)
        assert workspace.fetch_rows("SHOW TABLES") == [(second_name,)]


def test_out_of_memory_raises_resource_error_with_limit():
    with closing(Workspace(1, "10MB")) as workspace, pytest.raises(ResourceError, match="memory_limit = '10MB'"):
        workspace.fetch_row("SELECT len(list(n)) FROM range(10000000) AS _(n)")
