"""The node cases that ship with ONNX, and how their results are judged."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import reference
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from tilewright import onnx_backend


def listed(name):
    lines = (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()
    return dict(line.split(maxsplit=1) for line in lines if line and not line.startswith("#"))


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


REFUSED = listed("conformance/refusals.txt")  # each with words that its error must contain


def by_onnx_evaluator(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def by_onnx_runtime(model, feed):
    return list(reference(model, feed).values())


def by_numpy_in_float64(_, feed):
    signal = np.fft.ifft(feed["x"].astype(np.float64) @ [1, 1j], axis=1)
    return [np.stack([signal.real, signal.imag], -1).astype(np.float32)]


# Cases whose expected values we dispute, each with a source of the right ones. docs/accuracy.md
# gives the reasons in full.
MISTAKEN = {
    # The expansion of an older opset is given the result of the newest, which rounds less.
    **{
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_{form}": by_onnx_evaluator
        for dtype in ("float32", "float64")
        for axis in (0, 1, -1)
        for form in ("expanded", "expanded_ver18")
    },
    # It counts, in the divisor, the overhang that ceil_mode adds to a node without padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": by_onnx_runtime,
    # It expects its own rounding noise, where the true value is 0.
    "test_dft_inverse": by_numpy_in_float64,
    "test_dft_inverse_opset19": by_numpy_in_float64,
}


def coin_tosses(results, _):
    return [results[0].astype(bool).astype(results[0].dtype)]


def dropped_out(results, feed):
    is_kept = results[0] != 0
    return [is_kept * feed["x"] / (1 - feed["r"]), is_kept][: len(results)]


# Cases that expect the draws of NumPy's own generator. Each has what ours must be consistent with.
DRAWN = {
    **{
        f"test_bernoulli{kind}{form}": coin_tosses
        for kind in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
    **{
        f"test_training_dropout{kind}": dropped_out
        for kind in ("", "_default", "_default_mask", "_mask")
    },
}


def as_arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def assert_agree(results, outputs, case):
    for actual, expected in zip(results, outputs, strict=True):
        if expected is None or isinstance(expected, list):
            assert type(actual) is type(expected)
            assert_agree(actual or [], expected or [], case)
            continue
        expected = np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" not in expected.dtype.name:
            np.testing.assert_array_equal(actual, expected)
            continue
        # As in ONNX's own runner, bfloat16 may be off by two units in the last place.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        wide = (array.astype(np.float64) for array in (actual, expected))
        np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol)


def check(case, as_constants=False, **options):
    for inputs, outputs in (map(as_arrays, data) for data in case.data_sets):
        feed = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
        given, params = ([], feed) if as_constants else (inputs, None)
        results = onnx_backend.run_model(case.model, given, params=params, **options)
        if correct := MISTAKEN.get(case.name):
            stated, outputs = outputs, correct(case.model, feed)
            with pytest.raises(AssertionError):
                assert_agree(outputs, stated, case)
        elif consistent := DRAWN.get(case.name):
            assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in outputs]
            outputs = consistent(results, feed)
        assert_agree(results, outputs, case)
