import subprocess
import sys
import types

import pytest

from duckrt import cli
from duckrt.common.errors import DuckrtError


@pytest.mark.parametrize(("flag", "expected_prefix"), [("--help", "usage: duckrt"), ("--version", "duckrt 0.")])
def test_help_and_version_import_no_heavy_modules(flag, expected_prefix):
    script = f"""
import sys
from duckrt.cli import main
assert main([{flag!r}]) == 0
assert not {{"duckdb", "numpy", "pyarrow", "torch"}} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.startswith(expected_prefix)


def test_unknown_command_gets_a_suggestion(capsys):
    assert cli.main(["shel"]) == 2
    assert "Did you mean 'shell'?" in capsys.readouterr().err


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_command_receives_its_arguments_and_prints_a_one_line_error(command, monkeypatch, capsys):
    def main(argv):
        raise DuckrtError(f"No {argv}.")

    monkeypatch.setitem(sys.modules, cli.COMMANDS[command], types.SimpleNamespace(main=main))
    assert cli.main([command, "--help"]) == 1
    assert capsys.readouterr().err == "duckrt: No ['--help'].\n"
