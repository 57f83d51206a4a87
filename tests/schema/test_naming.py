import pytest

from duckrt.schema.naming import split_identifier


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("OwnerUserId", ("owner", "user", "id")),
        ("userIDs", ("user", "ids")),
        ("HTTPServer", ("http", "server")),
        ("stg_shop__order lines", ("stg", "shop", "order", "lines")),
        ("line2Total", ("line2", "total")),
        ("?", ()),
    ],
)
def test_split_identifier_splits_at_case_changes_and_punctuation(name, expected):
    assert split_identifier(name) == expected


def test_split_identifier_can_split_short_word_from_acronym():
    assert split_identifier("isAIOk") == ("is", "aiok")
    assert split_identifier("isAIOk", min_length_after_acronym=2) == ("is", "ai", "ok")
