"""Builds small ONNX models, and compares their compiled results with ONNX Runtime's."""

import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.runtime import host


class Net:
    """An ONNX graph under construction. `net.Relu(x)` adds a node and gives its output's name.

    An operand may be a name, an array or a number (which becomes a constant), or None (left out).
    """

    def __init__(self, opset=20, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants = [], [], []
        self.feed = {}

    def normal(self, *shape, scale=1.0):
        return np.asarray(scale * self.random.standard_normal(shape), np.float32)

    def input(self, value, shape=None, name=None):
        """An input, fed with `value`. `shape` may name open sizes."""
        value, name = np.asarray(value), name or f"x{len(self.inputs)}"
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        declared = value.shape if shape is None else shape
        self.inputs.append(helper.make_tensor_value_info(name, element, declared))
        self.feed[name] = value
        return name

    def constant(self, value):
        name = f"c{len(self.constants)}"
        value = np.float32(value) if isinstance(value, float) else value
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def __getattr__(self, operator):
        def add(*operands, outputs=1, **attributes):
            names = [
                "" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands
            ]
            name = f"{operator}{len(self.nodes)}"
            results = [f"{name}_{number}" for number in range(outputs)]
            self.nodes.append(helper.make_node(operator, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        if not operator[0].isupper():
            raise AttributeError(operator)
        return add

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def check(self, *outputs, **options):
        """Compile with `options`, compare with ONNX Runtime, and give the module."""
        model = self.model(*outputs)
        module = tw.compile(model, **options)
        assert_same(module.run(self.feed), reference(model, self.feed))
        return module


def reference(model, feed):
    return reference_for(model)(feed)


def reference_for(model):
    """A function that gives ONNX Runtime's outputs, with none of its own rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, dict(feed)), strict=True))


def assert_same(actual, expected, tolerance=1e-5, scale=0):
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, scale)


def assert_close(actual, expected, tolerance=1e-5, scale=0):
    """Integers, infinities and NaN are exact. Other floats may be off by `allowed_errors`."""
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected)
        for pair in zip(actual or [], expected or [], strict=True):
            assert_close(*pair, tolerance, scale)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f" or not tolerance or not expected.size:
        np.testing.assert_array_equal(actual, expected)
        return
    allowed = allowed_errors(expected, tolerance, scale)
    is_wrong = ~np.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    if is_wrong.any():
        first = tuple(np.argwhere(is_wrong)[0].tolist())
        raise AssertionError(
            f"{is_wrong.sum()} of {is_wrong.size} elements are off. The one at {first} is "
            f"{actual[first]!s}, and not within {allowed[first]:.2g} of {expected[first]!s}."
        )


def allowed_errors(expected, tolerance, scale=0):
    """`tolerance` times each magnitude plus a floor, and at most times the largest magnitude.

    The floor stands for the terms that may have cancelled. Where most of an output, a row or a
    channel cancels, its values do not show their size, and the test must give it as `scale`.
    """
    magnitudes = np.where(np.isfinite(expected), abs(expected), 0).astype("float64")
    # Normal samples rarely pass 8 medians, so an output of one scale has one bound throughout.
    floors = np.maximum(8 * typical_magnitudes(magnitudes), scale)
    # Tiny results are coarsely spaced, and each of a sum's terms may have underflowed to zero.
    stored, computed = np.finfo(expected.dtype), np.finfo(np.promote_types(expected.dtype, "f4"))
    underflow = float(stored.smallest_subnormal) + 100 * float(computed.tiny)
    return np.minimum(tolerance * (magnitudes + floors) + underflow, tolerance * magnitudes.max())


def typical_magnitudes(magnitudes):
    """The median, or if it is less, the largest in an element's row or in its slice of any axis.

    Zeros do not count, and equal values count once: they are masks, padding or copies. A group of
    fewer than 8 values does not count either, as all of them may be small by chance.
    """
    distinct = np.unique(magnitudes[magnitudes > 0])
    typical = distinct[(distinct.size - 1) // 2] if distinct.size else 0
    axes = range(magnitudes.ndim)
    for group in {(*axes[-1:],), *((*axes[:axis], *axes[axis + 1 :]) for axis in axes)}:
        peaks = magnitudes.max(group, keepdims=True)
        members = np.moveaxis(magnitudes, group, range(-len(group), 0)).reshape(peaks.size, -1)
        counts = np.count_nonzero(np.diff(np.sort(members), prepend=0), axis=1)
        typical = np.minimum(typical, np.where(counts.reshape(peaks.shape) < 8, np.inf, peaks))
    return typical


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected) if expected.size else 0


def assert_outputs_match(actual, expected, scale=0):
    """For whole networks. The norm is what the docs promise, but it overlooks small elements.

    Errors grow with depth, and the worst of many elements is several times as far off as the norm.
    """
    assert_same(actual, expected, 1e-3, scale)
    for name in expected:
        assert relative_error(actual[name], expected[name]) <= 1e-4, name


def assert_matches(module, model, feed, scale=0):
    assert_outputs_match(module.run(feed), reference(model, feed), scale)


def compiled_and_loaded(model, folder, **options):
    """The module, and its saved file, which has no way to compile anything further."""
    with warnings.catch_warnings(action="error"):
        tw.compile(model, **options).save(folder / "model.tw")
        return tw.compile(model, **options), tw.load(folder / "model.tw")


def assert_serves(model, feeds, folder, tolerance=1e-5, **options):
    """As compiled and from a saved file, with no warning, it gives what ONNX Runtime gives."""
    modules = compiled_and_loaded(model, folder, **options)
    for feed in feeds:
        expected = reference(model, feed)
        for module in modules:
            with warnings.catch_warnings(action="error"):
                assert_same(module.run(feed), expected, tolerance)
    return modules


def parsed(text, opset=20, ir_version=10):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(header + text)


def floats(*shape):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), np.float32)


def steps(module):
    """The kernel calls of a module, for tests of what was fused or chosen."""
    return module._compiled.program.steps


def runnable_targets():
    """This CPU, and the narrower vector units that it can also run."""
    names = {"avx2": "llvm -mcpu=haswell", "sse2": "llvm -mcpu=x86-64"}
    return ["llvm", *(target for feature, target in names.items() if feature in host.features())]


def run_apart(function, *arguments, timeout=180):
    """Calls a test module's function in a new process, where a hang or a crash does no harm."""
    script = f"from {function.__module__} import *; {function.__name__}(*sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"import sys; {script}", *map(str, arguments)]
    ended = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert ended.returncode == 0 and not ended.stderr, ended.stderr
