"""The node cases that ship with ONNX. Each passes, or is refused and listed in refusals.txt."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import tilewright as tw
from tilewright import onnx_backend

pytestmark = pytest.mark.filterwarnings("ignore:Compiling the model for each")


def listed(name):
    lines = (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()
    return {line.split()[0] for line in lines if line and not line.startswith("#")}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


REFUSED = listed("refusals.txt")


def as_arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def check(case, as_constants):
    for inputs, outputs in case.data_sets:
        inputs, options = as_arrays(inputs), {}
        if as_constants:
            names = [value.name for value in case.model.graph.input]
            inputs, options = [], {"params": dict(zip(names, inputs, strict=True))}
        results = onnx_backend.run_model(case.model, inputs, **options)
        for actual, expected in zip(results, map(np.asarray, as_arrays(outputs)), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if "float" not in expected.dtype.name:
                np.testing.assert_array_equal(actual, expected)
                continue
            # As in ONNX's own runner, bfloat16 may be off by two units in the last place.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            wide = (array.astype(np.float64) for array in (actual, expected))
            np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol)


@pytest.mark.parametrize("name", cases())
def test_with_run_time_inputs(name):
    if name in REFUSED:
        with pytest.raises(tw.Error):  # once it passes, take it off the list
            check(cases()[name], as_constants=False)
    else:
        check(cases()[name], as_constants=False)


@pytest.mark.parametrize("name", [name for name in cases() if name not in REFUSED])
def test_with_constant_inputs(name):
    check(cases()[name], as_constants=True)


def test_the_list_of_refusals_only_shrinks():
    assert len(REFUSED) <= 378
