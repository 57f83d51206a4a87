import ctypes
import os
import subprocess
import sys

import lightgbm
import numpy as np
import pytest

from duckrt.common.errors import DuckrtError
from duckrt.heads import lightgbm_binding
from duckrt.heads.lightgbm_binding import Booster, train_booster

PARAMETERS = {"deterministic": True, "verbose": -1, "num_threads": 1}

# Prints how many threads were started by loading the model text from stdin.
COUNT_LOADING_THREADS = """
import os, sys
from duckrt.heads.lightgbm_binding import Booster
model_text = sys.stdin.read()
thread_count = len(os.listdir("/proc/self/task"))
Booster(model_text)
print(len(os.listdir("/proc/self/task")) - thread_count)
"""


def train_small_model():
    features = np.random.default_rng(0).random((200, 3))
    rows = (features, features[:, 0], None)
    model_text, _ = train_booster({"objective": "l2", **PARAMETERS}, rows, 20, None, 5, lambda: None)
    return model_text


@pytest.fixture
def fail_library_load(monkeypatch):
    def fail_with(platform, message):
        def raise_os_error(path):
            raise OSError(message)

        monkeypatch.setattr(sys, "platform", platform)
        monkeypatch.setattr(ctypes, "CDLL", raise_os_error)

    lightgbm_binding._load_library.cache_clear()
    return fail_with


@pytest.mark.parametrize(("objective", "is_weighted"), [("binary", True), ("l1", True), ("l1", False)])
def test_binding_matches_the_lightgbm_package(objective, is_weighted):
    rng = np.random.default_rng(0)
    features = np.where(rng.random((900, 12)) < 0.1, np.nan, rng.random((900, 12)))[:, ::2]
    labels = np.nansum(features[:, :2], 1) + rng.normal(0, 0.3, 900)
    labels = labels > 1 if objective == "binary" else labels
    weights = rng.random(900) if is_weighted else np.ones(900)
    train_rows = (features[:600], labels[:600], weights[:600])
    validation_rows = (features[600:], labels[600:], weights[600:])
    parameters = {"objective": objective, **PARAMETERS}

    model_text, round_count = train_booster(parameters, train_rows, 200, validation_rows, 5, lambda: None)

    train_set = lightgbm.Dataset(*train_rows[:2], weight=train_rows[2])
    validation_set = train_set.create_valid(*validation_rows[:2], weight=validation_rows[2])
    early_stopping = lightgbm.early_stopping(5, verbose=False)
    expected = lightgbm.train(parameters, train_set, 200, [validation_set], callbacks=[early_stopping])
    assert 1 < round_count == expected.best_iteration < 200
    for booster in (Booster(model_text), Booster(expected.model_to_string())):
        np.testing.assert_array_equal(booster.predict_scores(features), expected.predict(features, raw_score=True))
        np.testing.assert_array_equal(booster.predict_leaves(features), expected.predict(features, pred_leaf=True))
        np.testing.assert_array_equal(booster.get_feature_gains(), expected.feature_importance("gain"))
        assert booster.dump_trees() == expected.dump_model()["tree_info"]
        assert booster.predict_scores(features[:0]).shape == (0,)
    with pytest.raises(RuntimeError, match="number of features"):
        Booster(model_text).predict_scores(features[:, :3])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_booster_loads_without_starting_threads():
    result = subprocess.run(
        [sys.executable, "-c", COUNT_LOADING_THREADS],
        input=train_small_model(),
        env={**os.environ, "OMP_NUM_THREADS": "4"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout == "0\n"


@pytest.mark.parametrize(
    ("platform", "message", "expected"),
    [
        ("darwin", "dlopen(lib_lightgbm.dylib): Library not loaded: @rpath/libomp.dylib", "brew install libomp"),
        ("linux", "libgomp.so.1: cannot open shared object file", "apt-get install libgomp1"),
        ("linux", "lib_lightgbm.so: invalid ELF header", "invalid ELF header. Reinstall lightgbm"),
    ],
)
def test_library_load_failure_names_the_fix(fail_library_load, platform, message, expected):
    fail_library_load(platform, message)
    with pytest.raises(DuckrtError, match=expected):
        train_small_model()
