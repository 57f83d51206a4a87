"""LightGBM on a matrix of features: the held-out rows choose the number of trees, then it fits on all."""

import lightgbm
import numpy as np
import pandas as pd
from harness import Problem

MAX_TREES = 1000
EARLY_STOPPING_ROUNDS = 50


def fit_and_predict(problem: Problem, matrix: pd.DataFrame, threads: int | None) -> np.ndarray:
    train_matrix = matrix.iloc[: len(problem.labels)]
    query_matrix = matrix.iloc[len(problem.labels) :]
    options = {"objective": problem.objective, "num_threads": threads or 0, "verbose": -1}
    if problem.objective == "multiclass":
        labels, classes = pd.factorize(problem.labels)
        options["num_class"] = len(classes)
    else:
        labels = problem.labels.to_numpy(float)
    held_out = problem.held_out
    validation_model = lightgbm.train(
        options,
        lightgbm.Dataset(train_matrix[~held_out], labels[~held_out]),
        MAX_TREES,
        valid_sets=[lightgbm.Dataset(train_matrix[held_out], labels[held_out])],
        callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
    )
    scores = np.asarray(
        lightgbm.train(options, lightgbm.Dataset(train_matrix, labels), validation_model.best_iteration).predict(
            query_matrix
        )
    )
    return classes[scores.argmax(axis=1)] if problem.objective == "multiclass" else scores
