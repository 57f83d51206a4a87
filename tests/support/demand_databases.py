"""Generated sales with a known expected value for each product and window."""

from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd

import duckrt

SCHEMA_ARGUMENTS = "keys := ['products.id'], links := ['sales.product_id -> products.id'], times := ['sales.day']"


@dataclass
class Sales:
    days: pd.DatetimeIndex  # [windows], the date of each window's row
    rates: np.ndarray  # [products, windows], the expected quantity

    def build_frame(self, seed: int = 0, **columns: np.ndarray) -> pd.DataFrame:
        """Return (product_id, day, quantity) and `columns`, each of which broadcasts to [products, windows]."""
        product_ids, windows = np.indices(self.rates.shape).reshape(2, -1)
        columns["quantity"] = np.random.default_rng(seed).poisson(self.rates)
        flattened = {name: np.broadcast_to(values, self.rates.shape).ravel() for name, values in columns.items()}
        return pd.DataFrame({"product_id": product_ids, "day": self.days[windows].date, **flattened})


def generate_levels(product_count: int, low: float, high: float) -> np.ndarray:
    """[products, 1], uniform in the logarithm."""
    return np.exp(np.random.default_rng(1).uniform(np.log(low), np.log(high), (product_count, 1)))


def connect(threads: int = 1, **frames: pd.DataFrame) -> duckdb.DuckDBPyConnection:
    """Create a table for each frame. `products` defaults to the ids in `sales`."""
    con = duckdb.connect(config={"threads": threads})
    duckrt.register(con)
    frames.setdefault("products", pd.DataFrame({"id": np.unique(frames["sales"]["product_id"])}))
    for name, frame in frames.items():
        con.from_df(frame).to_table(name)
    return con


def to_matrix(result: pd.DataFrame, column: str = "prediction") -> np.ndarray:
    """[products, steps]"""
    return result.pivot(index="id", columns="step", values=column).to_numpy(float)
