"""The manual's examples run, its links resolve, and its reference is complete."""

import re
from pathlib import Path

import pytest

from duckrt.planner.registry import FUNCTIONS

ROOT = Path(__file__).parents[2]
PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [str(path.relative_to(ROOT)) for path in PATHS]


def find_examples(page, language="sql"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def list_heading_ids(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)))
def test_sql_examples_run_and_return_predictions(shop, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in find_examples(page):
        for statement in shop.extract_statements(example):
            rows = shop.execute(statement.query).fetchall()
            assert rows or "FROM rt_predict" not in statement.query, statement.query


@pytest.mark.slow
def test_tutorial_runs_and_every_step_shows_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sql").symlink_to(ROOT / "sql")
    exec("\n".join(find_examples("docs/tutorial.md", "python")), {})
    output = capsys.readouterr().out
    assert " 0 rows" not in output
    assert all(text in output for text in ("customers.id", "own_past", "probability", "effect"))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_files_and_headings(page):
    path = ROOT / page
    for file_name, heading_id in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file_name if file_name else path
        assert target.exists(), file_name
        assert not heading_id or heading_id in list_heading_ids(target), f"{file_name}#{heading_id}"


def test_reference_lists_every_function_and_argument():
    reference = (ROOT / "docs/reference/functions.md").read_text()
    assert [name for name in FUNCTIONS if f"`{name}(" not in reference] == []
    arguments = {argument for function in FUNCTIONS.values() for argument in function.arguments}
    assert [argument for argument in arguments if f"`{argument}`" not in reference] == []
