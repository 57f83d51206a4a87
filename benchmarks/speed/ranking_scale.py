"""Times a top 10 for a generated shop with two customers to each product, and reports the peak memory.

python -m benchmarks.speed.ranking_scale --customers 100000 --threads 1
"""

import argparse
import time

import duckrt
from benchmarks.harness.protocols import Settings, connect, warm_up
from benchmarks.peers.usage import get_peak_megabytes

# A year of orders, ten to a customer. Half are from the customer's own few favourites.
SHOP = """
CREATE TABLE customers AS SELECT i AS id, 'region ' || hash(i) % 12 AS region FROM range({customers}) _(i);
CREATE TABLE products AS SELECT i AS id, 1 + hash(i) % 90 AS price FROM range({products}) _(i);
CREATE TABLE orders AS
SELECT
    i AS id,
    (hash(i || 'who') % {customers})::BIGINT AS customer_id,
    CASE WHEN hash(i || 'habit') % 2 = 0 THEN hash(customer_id || '/' || hash(i) % 3) % {products}
        ELSE floor((hash(i || 'what') % 1000000 / 1e6) ** 3 * {products}) END::BIGINT AS product_id,
    TIMESTAMP '2024-01-01' + to_minutes((hash(i || 'when') % 525600)::BIGINT) AS ordered_at
FROM range(10 * {customers}) _(i);
"""
CALL = "SELECT count(*) FROM rt_predict('customers', 'list(orders.product_id)', horizon := '30 days', k := 10)"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.ranking_scale", description=__doc__)
    parser.add_argument("--customers", type=int, default=100_000)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    settings = Settings(threads=args.threads)
    warm_up(settings)
    with connect(settings) as con:
        con.execute(SHOP.format(customers=args.customers, products=args.customers // 2))
        duckrt.register(con)
        start = time.process_time()
        ((rows,),) = con.execute(CALL).fetchall()
    peak = get_peak_megabytes() / 1000
    print(f"{rows:,} rows in {time.process_time() - start:.1f} CPU seconds, with a peak of {peak:.2f} GB")


if __name__ == "__main__":
    main()
