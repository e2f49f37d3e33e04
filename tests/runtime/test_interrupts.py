"""A signal stops a run. Each of these would take hours, and so fail by its time limit."""

import _thread
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from models import Net, assert_same, floats, parsed, reference, run_apart

import tilewright as tw
from tilewright import te

LOOP = """
    counting (int64 count, float[n] x) => (float[n] y, float[steps] firsts) {
        y, firsts = Loop(count, "", x) <
            body = step (int64 i, bool c, float[n] v) => (bool d, float[n] w, float first) {
                d = Identity(c)
                w = Cos(v)
                first = ReduceMax <keepdims = 0> (w)
            }
        >
    }
"""


def loop():
    short = {"count": np.array(9), "x": floats(5)}
    return parsed(LOOP), short, short | {"count": np.array(2**62)}


def reduction():
    """Its one kernel has a parallel loop."""
    net = Net()
    x = net.input(floats(30, 1), ["n", 1])
    wide = net.Expand(x, net.Concat(*[net.Shape(x, end=1)] * 2, axis=0))
    totals = net.ReduceSum(wide, [1])
    return net.model(totals), net.feed, {"x0": floats(10**7, 1)}


def pool():
    """One task alone is too long."""
    net = Net()
    x = net.input(floats(1, 1, 3, 4), [1, 1, "height", "width"])
    pooled = net.MaxPool(x, kernel_shape=[1001, 1001], pads=[500] * 4)
    return net.model(pooled), net.feed, {"x0": floats(1, 1, 2, 2 * 10**7)}


def suppression():
    """A routine, whose loops end where the data says."""

    def boxes(count):
        corners = 2 * np.arange(count, dtype="f")[None, :, None] + np.float32([0, 0, 1, 1])
        return {"x0": corners, "x1": np.abs(floats(1, 1, count))}

    net, short = Net(), boxes(20)
    operands = net.input(short["x0"], [1, "n", 4]), net.input(short["x1"], [1, 1, "n"])
    return (
        net.model(net.NonMaxSuppression(*operands, [10**7], [np.float32(0.5)])),
        short,
        boxes(3**14),
    )


def interrupt(work, delay=0.3):
    threading.Timer(delay, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        work()


def stop_each_kind(folder):
    for family in (loop, reduction, pool, suppression):
        model, short, endless = family()
        tw.compile(model).save(path := Path(folder, "model.tw"))
        for module in (tw.compile(model, threads=1), tw.load(path, threads=3)):
            module.run(short)
            interrupt(lambda: module.run(endless))  # noqa: B023
            assert_same(module.run(short), reference(model, short))


def test_ctrl_c_stops_any_run_and_leaves_the_module_usable(tmp_path):
    run_apart(stop_each_kind, tmp_path)


def stop_a_kernel():
    x, k = te.placeholder((4,)), te.reduce_axis((0, 2**50))
    total = te.compute((1,), lambda _: te.sum(x[k % 4], axis=k))
    kernel = te.build(te.create_schedule(total.op), [x, total])
    kernel._executable.link()
    interrupt(lambda: kernel(floats(4), np.zeros(1, "f")))


def test_ctrl_c_stops_a_kernel_of_one_plain_loop():
    run_apart(stop_a_kernel)


def go_on_after_a_handler():
    model, short, endless = loop()
    module, seen = tw.compile(model), []
    expected = module.run(short)

    def handler(*_):
        seen.append(module.run(short))
        if len(seen) == 3:
            raise TimeoutError
        threading.Timer(0.1, _thread.interrupt_main).start()

    signal.signal(signal.SIGINT, handler)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(TimeoutError):
        module.run(endless)
    for result in seen:
        assert_same(result, expected, tolerance=0)


def test_a_run_goes_on_until_a_handler_raises():
    run_apart(go_on_after_a_handler)


def end_with_a_run_in_progress():
    model, short, _ = loop()
    module, has_run = tw.compile(model), threading.Event()

    def keep_running():
        while module.run(short):
            has_run.set()

    threading.Thread(target=keep_running, daemon=True).start()
    has_run.wait()


def test_python_may_end_while_a_daemon_thread_runs():
    run_apart(end_with_a_run_in_progress)


def test_an_exception_at_the_start_of_a_callback_is_not_lost():
    """That is where Python raises KeyboardInterrupt, and where no `try` can catch it."""
    model, short, _ = loop()
    module = tw.compile(model)

    def raise_on_growing(frame, event, _):
        if event == "call" and frame.f_code.co_name.endswith("on_grow"):
            raise TimeoutError

    sys.setprofile(raise_on_growing)
    try:
        with pytest.raises(TimeoutError):
            module.run(short)
    finally:
        sys.setprofile(None)
    assert_same(module.run(short), reference(model, short))
