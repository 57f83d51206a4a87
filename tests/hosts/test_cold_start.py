import subprocess
import sys
from pathlib import Path

import pytest

SLOW_IMPORTS = {"lightgbm", "sklearn", "scipy.stats", "scipy.optimize", "transformers", "httpx"}
DEMO_SCRIPT = """
import duckdb, duckrt, sys
con = duckdb.connect()
duckrt.register(con)
con.execute(open("shop.sql").read() + open("demo.sql").read()).fetchall()
print(*sys.modules)
"""


@pytest.mark.slow
def test_demo_skips_slow_imports_once_embeddings_are_cached():
    def list_imported_modules():
        output = subprocess.check_output([sys.executable, "-c", DEMO_SCRIPT], cwd=Path(__file__).parents[2] / "sql")
        return set(output.decode().split())

    list_imported_modules()  # caches the embeddings of the column names
    modules = list_imported_modules()
    assert "torch" in modules and not modules & SLOW_IMPORTS
