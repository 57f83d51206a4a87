"""A ctypes binding of LightGBM's C API.

The Python package imports scikit-learn if it is installed, which takes longer than a small call.
The tests compare the two.
"""

import ctypes
import json
import sys
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_double, c_int, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from duckrt.common.errors import DuckrtError
from duckrt.common.parallel import map_slices

LabeledRows: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # features, labels and weights

# More threads gain little on samples this small. They also busy-wait, which is over ten times slower next to
# another busy process, and on macOS they can crash next to torch's OpenMP runtime.
THREAD_COUNT = 1
_THREAD_PARAMETER = f"num_threads={THREAD_COUNT}".encode()
MAX_ROWS_PER_TASK = 4096  # of a prediction

# From LightGBM's c_api.h
_DTYPE_FLOAT32 = 0
_DTYPE_FLOAT64 = 1
_PREDICT_RAW_SCORE = 1
_PREDICT_LEAF_INDEX = 2
_IMPORTANCE_SPLIT = 0
_IMPORTANCE_GAIN = 1
_ROW_MAJOR = 1
_ALL_ROUNDS = -1
_FIRST_VALIDATION_SET = 1

_INITIAL_BUFFER_BYTES = 1 << 20


def _open_library() -> ctypes.CDLL:
    package = find_spec("lightgbm")
    for path in Path(package.origin).parent.glob("*/lib_lightgbm.*") if package and package.origin else ():
        if path.suffix in (".so", ".dylib", ".dll"):
            return ctypes.CDLL(str(path))
    from lightgbm.basic import _LIB  # the layout is not a wheel's, so only the package can locate the library

    return _LIB


@cache
def _load_library() -> ctypes.CDLL:
    try:
        return _open_library()
    except OSError as error:
        if "libomp" in str(error) and sys.platform == "darwin":
            command = "brew install libomp"
        elif "libgomp" in str(error):
            command = "apt-get install libgomp1"
        else:
            raise DuckrtError(f"LightGBM's library could not be loaded: {error}. Reinstall lightgbm.") from error
        raise DuckrtError(
            f"LightGBM needs the OpenMP runtime, which is not installed. Install it with `{command}`, "
            "or use head := 'none', which fits no trees."
        ) from error


def _call(function_name: str, *arguments: Any) -> None:
    library = _load_library()
    c_arguments = (argument.ctypes if isinstance(argument, np.ndarray) else argument for argument in arguments)
    if library[f"LGBM_{function_name}"](*c_arguments):
        get_last_error = library["LGBM_GetLastError"]
        get_last_error.restype = ctypes.c_char_p
        raise RuntimeError(f"LightGBM: {get_last_error().decode(errors='replace')}")


def _build_matrix_arguments(features: np.ndarray) -> tuple[Any, ...]:
    is_double = features.dtype == np.float64
    data = np.ascontiguousarray(features, np.float64 if is_double else np.float32)
    return data, _DTYPE_FLOAT64 if is_double else _DTYPE_FLOAT32, *features.shape, _ROW_MAJOR


class _Handle(c_void_p):
    """A pointer to a LightGBM object, which is freed when the handle is garbage collected."""

    @classmethod
    def create(cls, type_name: str, constructor_name: str, *arguments: Any) -> "_Handle":
        handle = cls()
        _call(type_name + constructor_name, *arguments, byref(handle))
        finalizer = weakref.finalize(handle, _call, f"{type_name}Free", c_void_p(handle.value))
        finalizer.atexit = False  # type: ignore[misc]  # at exit, a worker thread may still be using the object
        return handle


def _create_dataset(rows: LabeledRows, parameters: bytes, reference: _Handle | None = None) -> _Handle:
    features, labels, weights = rows
    dataset = _Handle.create("Dataset", "CreateFromMat", *_build_matrix_arguments(features), parameters, reference)
    # With unit weights LightGBM would use its weighted median, which differs slightly from the unweighted one.
    fields = {b"label": labels, b"weight": None if np.all(weights == 1) else weights}
    for name, values in fields.items():
        if values is not None:
            data = np.ascontiguousarray(values, np.float32)
            _call("DatasetSetField", dataset, name, data, len(data), _DTYPE_FLOAT32)
    return dataset


def _serialize_booster(booster: _Handle, function_name: str, round_count: int = _ALL_ROUNDS) -> str:
    required_bytes = c_int64(_INITIAL_BUFFER_BYTES)
    buffer = ctypes.create_string_buffer(0)
    while required_bytes.value > len(buffer):
        buffer = ctypes.create_string_buffer(required_bytes.value)
        buffer_bytes = c_int64(len(buffer))
        _call(function_name, booster, 0, round_count, _IMPORTANCE_SPLIT, buffer_bytes, byref(required_bytes), buffer)
    return buffer.value.decode()


def _iter_round_numbers(max_rounds: int, get_extended_rounds: Callable[[], int]) -> Iterator[int]:
    yield from range(1, max_rounds + 1)
    yield from range(max_rounds + 1, get_extended_rounds() + 1)


def train_booster(
    parameters: dict[str, Any],
    train_rows: LabeledRows,
    max_rounds: int,
    validation_rows: LabeledRows | None,
    early_stopping_rounds: int,
    check_cancelled: Callable[[], None],
    get_extended_rounds: Callable[[], int] = lambda: 0,
) -> tuple[str, int]:
    """Return the model text and its round count, which minimizes the loss on `validation_rows` if they are given.

    After `max_rounds`, training continues to round `get_extended_rounds()`. So a final fit can start while the
    validation fit that sets its length is still running.
    """
    parameter_text = " ".join(f"{name}={value}" for name, value in parameters.items()).encode()
    train_set = _create_dataset(train_rows, parameter_text)
    validation_set = validation_rows and _create_dataset(validation_rows, parameter_text, train_set)
    booster = _Handle.create("Booster", "Create", train_set, parameter_text)
    if validation_set:
        _call("BoosterAddValidData", booster, validation_set)
    best_round = 0
    best_loss = np.inf
    loss = c_double()  # the objective has one metric
    for round_number in _iter_round_numbers(max_rounds, get_extended_rounds):
        check_cancelled()
        _call("BoosterUpdateOneIter", booster, byref(c_int()))
        if validation_set:
            _call("BoosterGetEval", booster, _FIRST_VALIDATION_SET, byref(c_int()), byref(loss))
            if round_number == 1 or loss.value < best_loss:
                best_round = round_number
                best_loss = loss.value
            elif round_number - best_round >= early_stopping_rounds:
                break
        else:
            best_round = round_number
    return _serialize_booster(booster, "BoosterSaveModelToString", best_round), best_round


def _limit_default_threads() -> None:
    """Set the thread count of calls that take no parameters, such as loading a model, which defaults to all cores.

    Any call with parameters sets it, until the next such call. LGBM_SetMaxThreads is not used, because it would
    also cap the application's own use of LightGBM.
    """
    _Handle.create(
        "Dataset", "CreateFromMat", *_build_matrix_arguments(np.zeros((1, 1))), _THREAD_PARAMETER + b" verbose=-1", None
    )


class Booster:
    """A trained model, loaded from its text."""

    def __init__(self, model_text: str) -> None:
        _limit_default_threads()
        self._handle = _Handle.create("Booster", "LoadModelFromString", model_text.encode(), byref(c_int()))
        feature_count = c_int()
        _call("BoosterGetNumFeature", self._handle, byref(feature_count))
        self.feature_count = feature_count.value

    def _predict(self, features: np.ndarray, prediction_type: int) -> np.ndarray:
        output_count = c_int64()
        _call("BoosterCalcNumPredict", self._handle, 1, prediction_type, 0, _ALL_ROUNDS, byref(output_count))
        outputs = np.empty((len(features), output_count.value))
        options = (prediction_type, 0, _ALL_ROUNDS, _THREAD_PARAMETER)

        def predict_rows(rows: slice) -> None:
            matrix = _build_matrix_arguments(features[rows])
            _call("BoosterPredictForMat", self._handle, *matrix, *options, byref(c_int64()), outputs[rows])

        map_slices(predict_rows, len(features), MAX_ROWS_PER_TASK)
        return outputs

    def predict_scores(self, features: np.ndarray) -> np.ndarray:
        """[rows] raw scores, of a model with one output."""
        return self._predict(features, _PREDICT_RAW_SCORE)[:, 0]

    def predict_leaves(self, features: np.ndarray) -> np.ndarray:
        """[rows, trees] leaf indices."""
        return self._predict(features, _PREDICT_LEAF_INDEX).astype(np.int64)

    def get_feature_gains(self) -> np.ndarray:
        """[features], the total gain of the splits on each."""
        gains = np.empty(self.feature_count)
        _call("BoosterFeatureImportance", self._handle, _ALL_ROUNDS, _IMPORTANCE_GAIN, gains)
        return gains

    def dump_trees(self) -> list[dict[str, Any]]:
        return json.loads(_serialize_booster(self._handle, "BoosterDumpModel"))["tree_info"]
