"""Initializers that are also inputs."""

import numpy as np
import pytest
from models import assert_same, assert_serves, floats, parsed, reference, steps

import tilewright as tw

DENSE = """g (float[n, 2] x, float[2, 2] w, float[k] b, float top) => (y)
<float[2, 2] w = {1, 2, 3, 4}, float[2] b = {0.5, -1}, float top = {2}> {
  p = MatMul(x, w)  q = Add(p, b)  y = Min(q, top)
}"""
WITH_AXES = """g (float[2, 3] x, int64[1] axes, float[1] scale) => (y)
<int64[1] axes = {0}, float[1] scale = {2}> { s = ReduceSum(x, axes)  y = Mul(s, scale) }"""


def test_a_run_may_override_any_of_them(tmp_path):
    x, others = {"x": floats(3, 2)}, {"w": floats(2, 2), "b": floats(1), "top": floats()}
    feeds = [x, *(x | {name: value} for name, value in others.items()), x | others, x]
    for module in assert_serves(parsed(DENSE), feeds, tmp_path):
        assert [info.name for info in module.inputs] == ["x"]
        assert len(steps(module)) == 1  # left alone, they are constants
        with pytest.raises(tw.Error, match="'w' must have shape"):
            module.run(x | {"w": floats(3, 2)})


@pytest.mark.parametrize("options", [{"params": {"w": floats(2, 2)}}, {"ir_version": 3}])
def test_some_are_only_constants(options):
    module = tw.compile(parsed(DENSE, 13, options.pop("ir_version", 10)), **options)
    with pytest.raises(tw.Error, match="no input named 'w'"):
        module.run({"x": floats(3, 2), "w": floats(2, 2)})


def test_one_that_decides_the_structure_is_fixed_by_saving(tmp_path):
    model, x = parsed(WITH_AXES), {"x": floats(2, 3)}
    module = tw.compile(model)
    with pytest.warns(UserWarning, match="Compiling the model for each"):
        assert_same(module.run(feed := x | {"axes": np.array([1])}), reference(model, feed))
    with pytest.warns(UserWarning, match=r"defaults of \['axes'\] cannot be overridden"):
        module.save(tmp_path / "model.tw")
    feed = x | {"scale": floats(1)}
    assert_same(tw.load(tmp_path / "model.tw").run(feed), reference(model, feed))
