import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from duckrt.features.basis import KNOT_COUNT, MISSING_SLOT, KnotPositions, build_bases


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([1, 7, 300, 6000]), st.sampled_from([np.float32, np.float64]))
def test_interpolation_matches_numpy_with_ties_missing_values_and_outliers(seed, row_count, dtype):
    rng = np.random.default_rng(seed)
    features = np.round(rng.standard_cauchy((2 * row_count, 6)) * [0, 0.1, 1, 100, 1e20, 1]).astype(dtype)
    features[rng.random(features.shape) < [0, 0, 0.3, 0, 0, 1]] = np.nan
    features[-1, 2:4] = (np.inf, -np.inf)
    knots, bases = build_bases(features[:row_count])
    assert np.isfinite(bases).all()

    functions = bases.sum(1)
    expected = [
        np.where(np.isnan(values), function[MISSING_SLOT], np.interp(values, feature_knots, function[:KNOT_COUNT]))
        for values, feature_knots, function in zip(features.T, knots, functions, strict=True)
    ]
    np.testing.assert_allclose(KnotPositions(features, knots).interpolate(functions), expected, atol=1e-4)
