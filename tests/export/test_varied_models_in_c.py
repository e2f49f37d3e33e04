"""Fallbacks, defaults, varying ranks and random operators in a C library."""

import numpy as np
import pytest
from c_programs import NATIVE, UNDER_VALGRIND, linux_only, x86_only
from models import Net, floats
from varied_models import assert_draws_like, drawing, flexible, structured

import tilewright as tw

pytestmark = linux_only


@pytest.mark.parametrize("system", [NATIVE, pytest.param(UNDER_VALGRIND, marks=x86_only)])
def test_unequal_sizes_varying_ranks_and_a_default(tmp_path, system):
    model, feeds = flexible()
    system.check(tmp_path, model, 2 * feeds, target=system.target or "llvm")
    refused = system.answer(tmp_path, [{"x": floats(3, 2), "y": floats(2, 2)}])
    assert refused.returncode == 2 and "to broadcast" in refused.stderr
    assert "must be 3, as in an axis before it, not 2" in refused.stderr


def test_the_fallback_takes_over_in_the_middle_of_a_run(tmp_path):
    net = Net()
    x, y = (net.input(floats(6)) for _ in range(2))
    model = net.model(net.Add(*(net.Compress(z, net.Greater(z, 0.0)) for z in (x, y))))
    one, two, three = (np.float32(np.arange(6) - 5 + count) for count in (1, 2, 3))
    pairs = (three, three), (three, one), (one, two), (two, two)
    NATIVE.check(tmp_path, model, [{x: a, y: b} for a, b in pairs], target="llvm")
    refused = NATIVE.answer(tmp_path, [{x: two, y: three}])
    assert refused.returncode == 2 and "axis before" not in refused.stderr


def test_a_seed_gives_python_s_numbers(tmp_path):
    model, feeds = drawing()
    expected = list(map(tw.compile(model).run, feeds))
    assert_draws_like(NATIVE.outputs(tmp_path, model, feeds, expected, target="llvm"), expected)


def test_sequences_are_refused(tmp_path):
    with pytest.raises(tw.Error, match="only tensors, but the model has s: sequence"):
        tw.export(structured()[0], tmp_path)
