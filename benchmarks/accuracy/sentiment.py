"""Zero-shot AUROC on labelled sentences, with and without the sentiment axis."""

import argparse
import csv
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
from sklearn.metrics import roc_auc_score

import duckrt

SENTENCE_COUNT = 1000
# The target's name, its type, and the score of the positive class.
TARGETS = [
    ("sentiment", "BOOLEAN", "probability"),
    ("is_positive", "BOOLEAN", "probability"),
    ("mood", "ENUM('negative', 'positive')", "probabilities['positive']"),
]


def predict_scores(sentences: list[str], name: str, column_type: str, score: str) -> list[float]:
    with duckdb.connect(config={"threads": 1}) as con:
        duckrt.register(con)
        columns = f"generate_subscripts($1, 1) AS id, unnest($1) AS body, NULL::{column_type} AS {name}"
        con.execute(f"CREATE TABLE reviews AS SELECT {columns}", [sentences])
        rows = con.execute(f"SELECT {score} FROM rt_predict('reviews', '{name}', head := 'none') ORDER BY id")
        return [value for (value,) in rows.fetchall()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.sentiment", description=__doc__)
    parser.add_argument("file", type=Path, help="CSV rows of a polarity (above 0 for positive) and a sentence")
    with parser.parse_args().file.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:SENTENCE_COUNT]]
    labels = [float(polarity) > 0 for polarity, _ in rows]
    sentences = [sentence for _, sentence in rows]
    variants = {
        "with the axis": nullcontext(),
        "without": mock.patch("duckrt.heads.zero_shot.get_polarity", lambda _: None),
    }
    for target in TARGETS:
        for variant, patch in variants.items():
            with patch:
                auroc = roc_auc_score(labels, predict_scores(sentences, *target))
            print(f"{target[0]} {target[1]}, {variant}: AUROC {100 * auroc:.1f}", flush=True)


if __name__ == "__main__":
    main()
