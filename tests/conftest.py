import signal
from pathlib import Path

import duckdb
import pytest

import duckrt

pytest_plugins = ["tests.support.host_fixtures", "tests.support.library_fixtures", "tests.support.shop_fixtures"]

SQL = Path(__file__).parent.parent / "sql"

# A background job starts with Ctrl-C ignored, and its children too. Some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def con():
    # There is already a test process for each core.
    with duckdb.connect(config={"threads": 1}) as connection:
        duckrt.register(connection)
        yield connection


@pytest.fixture
def shop(con):
    con.execute((SQL / "shop.sql").read_text())
    return con
