"""The processor time that the transformer takes for one row of a churn forecast, with its sampling and encoding."""

import argparse
import logging
import time

import duckdb
import numpy as np

import duckrt
from benchmarks.datasets.shop_variants import ANCHOR, build_shop_sql
from benchmarks.harness.instrumentation import intercept_batches
from duckrt.heads.backbone import Backbone
from duckrt.pipeline.predict import EstimatorBatch

REPETITION_COUNT = 3


def time_batch(batch: EstimatorBatch, backbone: Backbone) -> np.ndarray:
    """Return the number of rows and of cells, and the least seconds to build the contexts and to run the model."""
    estimator, context = batch.estimator.get_scalar_estimator(batch.context)
    features = estimator.extractor.transform(context, batch.query_rows)
    seconds = []
    for _ in range(REPETITION_COUNT):
        start_time = time.process_time()
        cells = estimator.build_contexts(context, batch.query_rows, features).cells
        encoded_time = time.process_time()
        backbone.compute_states(cells)
        seconds.append([encoded_time - start_time, time.process_time() - encoded_time])
    return np.array([len(cells), len(cells.type), *np.min(seconds, 0)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretraining.row_time", description=__doc__)
    parser.add_argument("--models", nargs="+", default=["base"])
    parser.add_argument("--customers", type=int, default=30_000)
    args = parser.parse_args()
    logging.getLogger("duckrt").setLevel(logging.ERROR)
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute(build_shop_sql(args.customers))
        duckrt.register(connection)
        for model in args.models:
            with intercept_batches(time_batch) as batches:
                connection.execute(
                    f"FROM rt_predict('customers', 'count(orders.*) = 0', '{ANCHOR}', horizon := '30 days', "
                    "head := 'none', model := ?)",
                    [model],
                ).fetchall()
            row_count, cell_count, *seconds = np.sum(batches, 0)
            encoding, running = 1e6 * np.array(seconds) / row_count
            print(
                f"{model}: {cell_count / row_count:.1f} cells; {encoding:.1f} µs to sample and encode, "
                f"{running:.1f} to run the model, {encoding + running:.1f} in all"
            )


if __name__ == "__main__":
    main()
