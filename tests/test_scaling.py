"""The predictor of benchmarks/scaling."""

import numpy as np
import pytest
from models import Net, assert_same, reference

import tilewright as tw
from benchmarks.scaling.clocks import Call, Loop, time_calls
from benchmarks.scaling.simulation import call_seconds


@pytest.mark.parametrize(
    ("tasks", "threads", "expected"),
    [([1] * 7, 64, 1), ([1] * 65, 64, 2), ([1] * 640, 16, 40), ([1] * 8 + [0] * 8, 2, 4)],
)
def test_a_pool_that_costs_nothing_is_held_up_only_by_the_tasks(tasks, threads, expected):
    loop = Loop(np.arange(len(tasks) + 1), np.cumsum([0, *tasks]))
    assert call_seconds(Call(0, 3, [loop]), threads, loop_cost=0) == 3 + expected


def test_a_loop_on_two_threads_costs_what_was_measured():
    loop = Loop(np.arange(3), np.array([0, 100, 200]))
    assert call_seconds(Call(0, 0, [loop]), 2, loop_cost=5) == 105


def test_the_clocks_see_each_kernel_and_change_no_result():
    net, results = Net(), []
    hidden = net.MatMul(net.input(net.normal(301, 67)), net.normal(67, 131))
    model = net.model(net.MatMul(net.Relu(hidden), net.normal(131, 45)))
    module = tw.compile(model)
    calls = time_calls(lambda: results.append(module.run(net.feed)), threads=1, repeats=2)
    assert [call.step for call in calls] == [0, 1]
    assert all(call.loops[-1].count > 1 for call in calls)
    assert_same(results[-1], reference(model, net.feed))
