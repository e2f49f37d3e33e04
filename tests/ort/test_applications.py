"""Real applications, unchanged, on each engine."""

import subprocess

import pytest

from benchmarks import turns
from benchmarks.applications import launching

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", launching.NEEDS)
def test_the_results_are_those_of_onnx_runtime(name, tmp_path):
    files = {True: tmp_path / "ours.npz", False: tmp_path / "theirs.npz"}
    for is_ours, results in files.items():
        words = launching.command(name, results, is_ours)
        ended = subprocess.run(
            words, env=launching.variables(), input="", capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
        assert ended.stderr.count("in place of ONNX Runtime") == is_ours
    assert launching.difference(*files.values()) <= turns.MOST_ERROR
