from duckrt.model.attention_plan import ATTENTION_TYPES, build_attention_plan
from tests.support.random_models import RTJ_STYLE_CONFIG, create_random_cells


def test_small_columns_skip_only_column_attention():
    cells = create_random_cells(RTJ_STYLE_CONFIG, context_count=16, column_count=30)
    for min_column_cells in (1, 2):
        plan = build_attention_plan(cells, num_blocks=3, min_column_cells=min_column_cells)
        min_key_counts = dict(zip(ATTENTION_TYPES, (layer.key_counts.min() for layer in plan.layers), strict=False))
        assert min_key_counts == {"col": min_column_cells, "feat": 1, "nbr": 1}
