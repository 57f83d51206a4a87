import duckdb
import pytest

from duckrt.common import sql_parser
from duckrt.common.errors import DuckrtError
from duckrt.planner.literal_lists import AbbreviatedExpression
from duckrt.schema.model import Column, Table

NUMBERS = ", ".join(map(str, range(-50, 250, 2)))
TEXTS = ",".join(f"'it''s, {index}) --'" for index in range(150))
ROWS = f"""SELECT i AS id, nullif(i, 7) AS parent_id, i::VARCHAR AS code, 'it''s, ' || i || ') --' AS name,
    'IN ({NUMBERS})' AS note FROM range(-100, 300) _(i)"""
TYPES = {"id": "BIGINT", "parent_id": "BIGINT", "code": "VARCHAR", "name": "VARCHAR"}
TABLE = Table("items", "items", [Column(name, TYPES[name], index) for index, name in enumerate(TYPES)])


@pytest.mark.parametrize(
    ("text", "list_count", "subquery_count"),
    [
        (f"id IN ({NUMBERS})", 1, 1),
        (f"id not in({NUMBERS}) AND name IN (\n{TEXTS}\n)", 2, 2),
        (f"id IN (SELECT range FROM range(30) WHERE range IN ({NUMBERS}))", 1, 0),
        (f"(nullif(id, 0) NOT IN ({NUMBERS})) IS NULL", 1, 0),
        (f"(parent_id NOT IN ({NUMBERS})) IS NULL", 1, 1),
        (f"code IN ({NUMBERS})", 1, 0),
        (f"id IN ({NUMBERS}, {2**70})", 1, 0),
        (f"list_filter([id], lambda id: id IN ({NUMBERS})) <> []", 1, 0),
        ("id IN (1, 2)", 0, 0),
        (f"id IN ({NUMBERS}, 1 + 2)", 0, 0),
        (f"note = 'IN ({NUMBERS})'", 0, 0),
        (f"note = $$IN ({NUMBERS})$$", 0, 0),
        (f"id > 0 /* IN ({NUMBERS}) */", 0, 0),
    ],
)
def test_expanded_expression_selects_the_same_rows(text, list_count, subquery_count):
    expression = AbbreviatedExpression.parse(text, "rows")
    assert len(expression.lists) == list_count
    sql = expression.expand_lists(sql_parser.format_expression(expression.tree), TABLE)
    assert sql.count("from_json") == subquery_count
    with duckdb.connect(config={"threads": 1}) as con:
        actual, expected = (con.sql(f"FROM ({ROWS}) WHERE {each} ORDER BY id").fetchall() for each in (sql, text))
    assert actual == expected != []


def test_error_quotes_the_original_text():
    with pytest.raises(DuckrtError, match=r"single expression.*-50, -48"):
        AbbreviatedExpression.parse(f"id IN ({NUMBERS}) FROM other", "rows")
