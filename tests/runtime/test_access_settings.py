"""The caller's security and spill settings hold inside the workspace."""

import json
import shutil
from contextlib import closing

import duckdb
import pytest

from duckrt.common.access_settings import AccessSettings
from duckrt.common.errors import ResourceError
from duckrt.common.workspace import Workspace
from duckrt.hosts.connection import register_functions
from duckrt.model.sources import BASE_MODEL_DIRECTORY
from duckrt.planner.registry import FunctionSpec
from duckrt.planner.result_columns import build_text_columns

SPILLING_SQL = "SELECT range, hash(range) FROM range(1500000)"


def read_workspace_settings(con):
    def run_settings(execution):
        rows = execution.workspace.fetch_rows("SELECT name, value FROM duckdb_settings()")
        yield {"settings": [json.dumps(dict(rows))]}

    register_functions(
        con, extra_functions=[FunctionSpec("_rt_test", run_settings, (), build_text_columns("settings"))]
    )
    return json.loads(con.execute("FROM _rt_test()").fetchall()[0][0])


def test_workspace_has_the_callers_settings(con, tmp_path):
    con.execute(f"""
        SET temp_directory = '{tmp_path}'; SET max_temp_directory_size = '2GiB'; SET temp_file_encryption = true;
        SET memory_limit = '-1'; SET autoinstall_known_extensions = false; SET enable_external_access = false;
        SET lock_configuration = true""")
    settings = read_workspace_settings(con)
    caller_settings = dict(con.execute("SELECT name, value FROM duckdb_settings()").fetchall())
    names = ["max_temp_directory_size", "temp_file_encryption", "memory_limit", "autoinstall_known_extensions"]
    for name in [*names, "enable_external_access"]:
        assert settings[name] == caller_settings[name]
    assert settings["temp_directory"].startswith(str(tmp_path / "duckrt-"))
    assert not list(tmp_path.iterdir())


def test_workspace_spills_to_a_private_directory_without_external_access(tmp_path):
    access = AccessSettings(temp_directory=str(tmp_path / "spill"), enable_external_access=False)
    with closing(Workspace(1, "12MB", access=access)) as workspace:
        workspace.flush()
        workspace.create_table("t", SPILLING_SQL)
        assert list(workspace.spill_directory.iterdir())
        assert workspace.spill_directory.stat().st_mode & 0o077 == 0
    assert not list((tmp_path / "spill").iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temp_directory": ""}, "memory_limit = '12MB'"),
        ({"max_temp_directory_size": "1.0 MiB"}, "max_temp_directory_size = '1.0 MiB'"),
    ],
)
def test_spill_limit_raises_resource_error(settings, message):
    workspace = Workspace(1, "12MB", access=AccessSettings(**settings))
    with closing(workspace), pytest.raises(ResourceError, match=message):
        workspace.create_table("t", SPILLING_SQL)


@pytest.mark.parametrize("function", ["rt_predict", "rt_embed", "rt_fit"])
@pytest.mark.parametrize("model", ["{directory}/model", "{directory}/allowed/../model", "someone/model"])
def test_model_is_refused_without_external_access(con, tmp_path, function, model):
    shutil.copytree(BASE_MODEL_DIRECTORY, tmp_path / "model")
    (tmp_path / "allowed").mkdir()
    con.execute(f"""
        CREATE TABLE shops AS SELECT i AS id, nullif(i % 3, 0) AS size FROM range(30) _(i);
        SET allowed_directories = ['{tmp_path}/allowed']; SET enable_external_access = false""")
    with pytest.raises(duckdb.Error, match="duckrt: .*enable_external_access"):
        con.execute(f"FROM {function}('shops', 'size', model := '{model.format(directory=tmp_path)}')").fetchall()


def test_model_in_an_allowed_directory_is_accepted(tmp_path):
    (tmp_path / "model").mkdir()
    access = AccessSettings(allowed_directories=[f"{tmp_path}/"], enable_external_access=False)
    access.check_model_access(str(tmp_path / "model"))
    access.check_model_access("base")
