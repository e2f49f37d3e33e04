"""A device belongs to the process that opened it, and leaves that process as it was."""

import gc
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
from models import Net, assert_same

import tilewright as tw


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_the_device(gpu, tmp_path):
    net = Net()
    result = net.Relu(net.input(net.normal(5, 7)))
    modules = {"used": net.check(result, **gpu), "fresh": tw.compile(net.model(result), **gpu)}
    modules["used"].save(tmp_path / "model.tw")
    expected = modules["used"].run(net.feed)

    def child():
        for attempt in (
            lambda: modules["used"].run(net.feed),
            lambda: modules["fresh"].run(net.feed),
            lambda: tw.load(tmp_path / "model.tw", device=gpu.get("device")).run(net.feed),
        ):
            with pytest.raises(tw.Error, match=r"does not survive a fork.*'spawn'"):
                attempt()
        modules.clear()
        gc.collect()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert_same(modules["used"].run(net.feed), expected)


@pytest.mark.parametrize("first", ["tilewright", "pyopencl"])
def test_opencl_changes_no_setting_and_keeps_no_pickle(first, intel, tmp_path):
    """Intel's compiler logs even its successes, of which pyopencl would warn."""
    script = f"""if True:
        import os, sys, warnings, {first}
        from models import Net
        environment, net = dict(os.environ), Net()
        result = net.Relu(net.input(net.normal(5)))
        net.check(result)
        warnings.simplefilter("error")
        original = warnings.catch_warnings.__enter__
        def enter(self):
            assert "tilewright" not in sys._getframe(1).f_globals["__name__"], "filters swapped"
            return original(self)
        warnings.catch_warnings.__enter__ = enter
        net.check(result, **{intel!r})
        assert dict(os.environ) == environment
    """
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("PYOPENCL_NO_CACHE", None)
    tests = Path(__file__).parent.parent
    subprocess.run([sys.executable, "-c", script], cwd=tests, env=environment, check=True)
    assert not [path for path in tmp_path.iterdir() if path.name in ("pyopencl", "pytools")]
