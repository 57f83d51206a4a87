import duckdb
import pytest

pytestmark = pytest.mark.slow


def create_snapshot(db, name, key, source, validity_columns=("dbt_valid_from", "dbt_valid_to")):
    """Create three versions of each row: 'old', 'present' from October, and 'later' from after the anchor."""
    db.execute(f"""
        CREATE OR REPLACE TABLE {name} AS
        SELECT id AS {key}, tier, since::TIMESTAMP AS {validity_columns[0]}, until::TIMESTAMP AS {validity_columns[1]}
        FROM {source}, (VALUES ('old', '2023-01-01', '2023-10-01'), ('present', '2023-10-01', '2024-01-09'),
                               ('later', '2024-01-09', NULL)) AS _(tier, since, until)""")


def check_future_versions_are_hidden(db, name, **context_arguments):
    cells = db.fetch_context("cells := 256", **context_arguments)
    tiers = {(cell[5], str(cell[6])[:10]) for cell in cells if cell[2] == name and cell[4] == "tier"}
    assert ("present", "2023-10-01") in tiers
    assert tiers <= {("present", "2023-10-01"), ("old", "2023-01-01")}
    assert not any("2024-01-09" in str(cell) for cell in cells)
    db.execute(f"DELETE FROM {name} WHERE tier = 'later'; UPDATE {name} SET dbt_valid_to = NULL WHERE tier = 'present'")
    assert db.fetch_context("cells := 256", **context_arguments) == cells
    return cells


def test_versioned_child_hides_future_versions(shop_db):
    create_snapshot(shop_db, "plans", "customer_id", "customers")
    assert "plans.customer_id -> customers.id" in shop_db.find_columns("link")
    check_future_versions_are_hidden(shop_db, "plans")


def test_snapshot_links_to_source_table(shop_db):
    create_snapshot(shop_db, "customers_snapshot", "id", "customers")
    assert {"customers_snapshot.id -> customers.id", "orders.customer_id -> customers.id"} <= shop_db.find_columns(
        "link"
    )
    check_future_versions_are_hidden(shop_db, "customers_snapshot")


def test_versioned_parent_hides_future_versions(shop_db):
    create_snapshot(shop_db, "regions", "id", "range(3) AS r(id)")
    shop_db.execute("ALTER TABLE customers ADD region_id INTEGER; UPDATE customers SET region_id = id % 3")
    assert "customers.region_id -> regions.id" in shop_db.find_columns("link")
    check_future_versions_are_hidden(shop_db, "regions")


def test_versioned_target_table_has_one_row_per_entity(shop_db):
    create_snapshot(shop_db, "customers", "id", "customers")
    assert {cell[0] for cell in check_future_versions_are_hidden(shop_db, "customers")} == set(range(1, 31))
    with pytest.raises(duckdb.Error, match="a value for each version"):
        shop_db.fetch_context("among := 'tier = ''old'''")
    assert not shop_db.fetch_context("among := 'last(customers.tier) = ''old'''")


def test_overlapping_given_versions_raise_error(shop_db):
    create_snapshot(shop_db, "plans", "customer_id", "customers", ("a", "b"))
    versions = "versions := ['plans.(a, b)']"
    assert shop_db.fetch_context(versions)
    shop_db.execute("UPDATE plans SET b = NULL WHERE customer_id = 7")
    with pytest.raises(duckdb.Error, match=r"overlap: customer_id 7 .* lead\(a\)"):
        shop_db.fetch_context(versions)
    with pytest.raises(duckdb.Error, match="Name two dates"):
        shop_db.fetch_context("versions := ['plans.a']")


def test_numeric_valid_to_raises_error_unless_excluded(shop_db):
    create_snapshot(shop_db, "plans", "customer_id", "customers")
    shop_db.execute("ALTER TABLE plans ALTER dbt_valid_to TYPE BIGINT USING month(dbt_valid_to)")
    with pytest.raises(duckdb.Error, match="'plans.dbt_valid_to' is BIGINT"):
        shop_db.fetch_context()
    cells = shop_db.fetch_context("exclude := ['plans.dbt_valid_to'], cells := 256")
    assert {cell[5] for cell in cells if cell[2] == "plans" and cell[4] == "tier"} <= {"old", "present"}
    assert any(cell[2] == "plans" for cell in cells)
