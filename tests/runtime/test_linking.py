"""Linking into a process whose address space is in pieces, as after long use."""

import subprocess
import sys

import pytest
from models import Net

import tilewright as tw

# Leaves only single pages free among the existing mappings, each 3 GiB from the next.
SCRIPT = """
import ctypes, mmap, sys, numpy, tilewright
x, PAGE, FAR = numpy.linspace(-1, 1, 37, dtype="f"), mmap.PAGESIZE, 3 << 30
first = tilewright.load(sys.argv[1], threads=1)
first.run({"x0": x})
libc, word = ctypes.CDLL(None), ctypes.c_long
libc.mmap.restype, libc.mmap.argtypes, libc.munmap.argtypes = word, [word] * 6, [word] * 2
def reserve(size): return libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
wall = reserve(64 * FAR)
for size in (1 << 20, PAGE):
    any(reserve(size) < wall for _ in range(100_000))
for number in range(64): libc.munmap(wall + number * FAR, PAGE)
(y,) = tilewright.load(sys.argv[1], threads=1).run({"x0": x}).values()
numpy.testing.assert_allclose(y, numpy.exp(x), rtol=1e-6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_code_reaches_its_constants_wherever_memory_is_free(tmp_path):
    net = Net()
    tw.compile(net.model(net.Exp(net.input(net.normal(37))))).save(tmp_path / "model.tw")
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "model.tw"], check=True)
