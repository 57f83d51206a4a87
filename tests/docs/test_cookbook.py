"""Each cookbook recipe runs on the demo shop and recovers the pattern that the data was generated with."""

from pathlib import Path

import pytest

RECIPES = {path.stem: path for path in (Path(__file__).parents[2] / "sql" / "cookbook").glob("*.sql")}
EXPECTED_CONDITIONS = {
    "churn": "min(risk) > 0.5 AND sum(risk_on_premium) < sum(risk)",
    "lifetime_value": "arg_max(plan, per_customer) = 'premium'",
    "demand": "count(*) = 80 AND bool_and(0 < expected_units AND expected_units < units_to_stock)",
    "recommendations": "count(*) > 100 AND median(len(suggestions)) = 3",
    "missing_categories": "count(*) = 60 AND count(plan) = 60",
    "look_alikes": "count(*) = 20 AND bool_and(id IN (SELECT customer_id FROM orders WHERE ordered_at > '2024-05-01'))",
}


@pytest.mark.slow
@pytest.mark.usefixtures("brief_calibration")
@pytest.mark.parametrize("name", sorted(RECIPES))
@pytest.mark.slow
def test_cookbook_recipe_recovers_generated_pattern(shop, name):
    shop.execute("SET threads = 1")
    shop.register("result", shop.execute(RECIPES[name].read_text()).df())
    assert shop.execute(f"SELECT {EXPECTED_CONDITIONS[name]} FROM result").fetchall() == [(True,)]
