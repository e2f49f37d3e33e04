"""What is asked of deployed files, and of their tiny twins."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from models import assert_matches, reference, relative_error

import tilewright as tw


def saved_and_loaded(model):
    """A loaded model cannot fall back on compiling for each shape."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with warnings.catch_warnings(action="error"):
            tw.compile(model).save(path := Path(folder, "model.tw"))
        return tw.load(path)


def assert_as_close(ours, theirs, exact):
    """Each is a list of runs. One step that rounds the other way changes all that follow it, so a
    short run may be further off than the peer's by chance, and each element counts the same."""
    for name in theirs[0]:
        our_errors, their_errors = (
            np.array([relative_error(a[name], b[name]) for a, b in zip(runs, exact, strict=True)])
            for runs in (ours, theirs)
        )
        sizes = [run[name].size for run in exact]
        assert our_errors @ sizes <= 1.1 * their_errors @ sizes, name
        assert (our_errors <= 1.5 * their_errors).all(), name


def check_float(model, feeds, scale=0):
    module = saved_and_loaded(model)
    for feed in feeds:
        assert_matches(module, model, feed, scale)
    return module


def check_quantised(model, original, feeds):
    module = saved_and_loaded(model)
    assert_as_close(
        [module.run(feed) for feed in feeds],
        [reference(model, feed) for feed in feeds],
        [reference(original, feed) for feed in feeds],
    )
    return module
