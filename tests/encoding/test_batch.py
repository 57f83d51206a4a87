import numpy as np

from duckrt.encoding.batch import RowLookup


def test_row_lookup_finds_only_parents_in_the_same_context():
    # (query index, table index, row id): a parent with two children, and a child in another context.
    rows = np.array([(0, 1, 7), (0, 0, 3), (0, 1, 8), (1, 1, 7)])
    lookup = RowLookup(2, *rows.T)
    edges = lookup.find_edges(np.array([0, 2, 3]), 0, np.array([3, -1, 3]))
    assert edges.tolist() == [[0, 1]]
