import pytest

from duckrt.common.subsampling import select_evenly_spaced


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ((3, 3, 5), {}, []),
        ((3, 6, 5), {}, [3, 4, 5]),
        ((10, 21, 4), {}, [10, 13, 16, 20]),
        ((10, 21, 4), {"round_to_nearest": True}, [10, 13, 17, 20]),
        ((0, 101, 5), {"recency_power": 2}, [0, 50, 70, 86, 100]),
        ((0, 6, 5), {"recency_power": 4, "round_to_nearest": True}, [0, 4, 5]),
    ],
)
def test_select_evenly_spaced_returns_distinct_indices_with_both_ends(arguments, options, expected):
    assert select_evenly_spaced(*arguments, **options).tolist() == expected
