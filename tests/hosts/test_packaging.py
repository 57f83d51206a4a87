"""The installed package contains every file that it needs."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.small_shop import SCORES_SQL

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_package_files(directory):
    return {path.relative_to(directory) for path in (directory / "duckrt").rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "duckrt", source / "duckrt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def test_wheel_from_sdist_predicts_outside_the_checkout(source, tmp_path, small_shop_path, expected_scores):
    site = tmp_path / "site"
    run_command(sys.executable, "-m", "build", "--no-isolation", source)
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert list_package_files(site) == list_package_files(source)
    script = """
import duckdb, duckrt, sys
assert duckrt.__file__.startswith(sys.argv[1])
con = duckdb.connect(sys.argv[2])
duckrt.register(con)
print(con.sql(sys.argv[3]).count("probability").fetchall()[0][0])
"""
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = run_command(sys.executable, "-c", script, site, small_shop_path, SCORES_SQL, cwd=site, env=environment)
    assert output.split()[-1] == str(len(expected_scores))


def test_install_from_git_url_contains_every_file(source, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run_command(*git, *arguments, cwd=source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    run_command(
        sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", f"git+{source.as_uri()}"
    )
    assert list_package_files(tmp_path / "site") == list_package_files(source)
