"""Fits lifelines' Cox model: python cox.py TRAIN.csv TEST.csv OUTPUT.csv DAYS [DAYS ...]

Both inputs have the column `id` and the features, and TRAIN also has `duration` in days and `has_event`. OUTPUT gets
(id, step, probability), the probability of an event within each of DAYS.
"""

import sys

import pandas as pd
from lifelines import CoxPHFitter

PENALIZER = 0.001  # only so that collinear features converge
STEP_SIZE = 0.5  # the default of 0.95 diverges on skewed counts


def main() -> None:
    train_path, test_path, output_path, *days = sys.argv[1:]
    train = pd.read_csv(train_path).drop(columns="id")
    train = train.loc[:, train.nunique() > 1]
    model = CoxPHFitter(penalizer=PENALIZER).fit(train, "duration", "has_event", fit_options={"step_size": STEP_SIZE})
    survival = model.predict_survival_function(pd.read_csv(test_path, index_col="id"), list(map(float, days)))
    survival.index = pd.RangeIndex(1, len(days) + 1, name="step")
    (1 - survival).rename_axis(columns="id").stack().rename("probability").to_csv(output_path)


if __name__ == "__main__":
    main()
