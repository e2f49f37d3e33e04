"""Runs code for Intel's AMX on CPUs that lack it.

Each of its instructions becomes a call of a method here, which does what Intel's manual says with
the calling thread's own tiles. What would be a fault on the CPU is noted, and fails the test.
"""

import ctypes
import re
import struct
import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

from tilewright.compiler import native
from tilewright.runtime import host
from tilewright.target import Machine

FEATURES = frozenset({"amx-tile", "amx-int8", "amx-bf16"})
_TILES, _MOST_ROWS, _MOST_BYTES = 8, 16, 64
_BYTE, _POINTER, _STRIDE = ctypes.c_int8, ctypes.c_void_p, ctypes.c_int64
_PARAMETERS = {
    "ldtilecfg": (_POINTER,),
    "tilerelease": (),
    "tilezero": (_BYTE,),
    **dict.fromkeys(["tileloadd64", "tilestored64"], (_BYTE, _POINTER, _STRIDE)),
    **dict.fromkeys(["tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud", "tdpbf16ps"], (_BYTE,) * 3),
}
_CALL = re.compile(rf"@llvm\.x86\.({'|'.join(_PARAMETERS)})(?=\()")
_SIGNS = {"s": np.int8, "u": np.uint8}


class Fault(Exception):
    pass


def _require(condition, fault):
    if not condition:
        raise Fault(fault)


def _memory(address, stride, shape):
    _require(stride >= 0, "the stand-in takes no negative stride")
    span = (ctypes.c_uint8 * ((shape[0] - 1) * stride + shape[1])).from_address(address)
    return np.ndarray(shape, np.uint8, span, strides=(stride, 1))


def _flushed(floats):
    return np.where(
        abs(floats) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), floats), floats
    )


class StandIn:
    def __init__(self):
        self.tiles = {}  # by thread. One that has no configuration has no entry.
        self.is_permitted = False
        self.faults, self.counts, self.threads = [], Counter(), set()
        self._entries = {name: self._entry(name) for name in _PARAMETERS}

    def _entry(self, name):
        def call(*operands):
            self.counts[name] += 1
            self.threads.add(threading.get_ident())
            try:
                self.execute(name, *operands)
            except Exception as fault:  # it cannot pass through the kernel
                self.faults.append(f"{name}: {fault!r}")

        return ctypes.CFUNCTYPE(None, *_PARAMETERS[name])(call)

    def substituted(self, source):
        def address(match):
            return f"inttoptr (i64 {ctypes.cast(self._entries[match[1]], _POINTER).value} to ptr)"

        return _CALL.sub(address, source)

    def permit(self):
        self.is_permitted = True
        return 0

    def execute(self, name, *operands):
        if name.startswith("tdp"):
            self._multiply(name, *operands)
        else:
            getattr(self, f"_{name}")(*operands)

    def _tile(self, number):
        _require(self.is_permitted, "the process has not asked for tiles")
        tiles = self.tiles.get(threading.get_ident())
        _require(tiles is not None, "the thread has no configuration")
        _require(0 <= number < _TILES and tiles[number].size, f"tile {number} is not configured")
        _require(tiles[number].shape[1] % 4 == 0, f"tile {number} has no whole words")
        return tiles[number]

    def _ldtilecfg(self, address):
        content = ctypes.string_at(address, 64)
        if (palette := content[0]) == 0:
            self._tilerelease()
            return
        widths, heights = struct.unpack_from("<16H", content, 16), content[48:]
        _require(palette == 1, "there is no such palette")
        _require(content[1] == 0, "the first load would skip rows")
        _require(not any([*content[2:16], *widths[_TILES:], *heights[_TILES:]]), "reserved bytes")
        shapes = list(zip(heights[:_TILES], widths[:_TILES], strict=True))
        for rows, width in shapes:
            _require(rows <= _MOST_ROWS and width <= _MOST_BYTES, "a tile is too large")
            _require((rows == 0) == (width == 0), "a tile is half configured")
        self.tiles[threading.get_ident()] = [np.zeros(shape, np.uint8) for shape in shapes]

    def _tilerelease(self):
        self.tiles.pop(threading.get_ident(), None)

    def _tilezero(self, number):
        self._tile(number)[:] = 0

    def _tileloadd64(self, number, address, stride):
        tile = self._tile(number)
        tile[:] = _memory(address, stride, tile.shape)

    def _tilestored64(self, number, address, stride):
        tile = self._tile(number)
        _memory(address, stride, tile.shape)[:] = tile

    def _multiply(self, name, *numbers):
        _require(len(set(numbers)) == 3, "a tile is named twice")
        total, left, right = map(self._tile, numbers)
        (rows, width), words = total.shape, len(right)
        fits = left.shape == (rows, 4 * words) and right.shape[1] == width
        _require(fits, "the shapes do not fit")
        if name != "tdpbf16ps":
            first = left.view(_SIGNS[name[4]]).astype(np.int32)
            second = right.view(_SIGNS[name[5]]).reshape(words, -1, 4).transpose(0, 2, 1)
            total.view(np.int32)[:] += first @ second.reshape(4 * words, -1).astype(np.int32)
            return
        first, second = (
            _flushed((x.view(np.uint16).astype(np.uint32) << 16).view(np.float32))
            for x in (left, right)
        )
        # The even and the odd halves of the words are summed apart, and then added to the total.
        first, second = first.reshape(rows, words, 1, 2), second.reshape(words, -1, 2)
        with np.errstate(all="ignore"):
            halves = _flushed((first * second).sum(axis=1, dtype=np.float32))
            sums = total.view(np.float32)
            sums[:] = _flushed(_flushed(sums) + _flushed(halves[..., 0] + halves[..., 1]))


@contextmanager
def standing_in(monkeypatch):
    """This CPU then seems to have AMX, beside the vectors that it really has."""
    if not Machine("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell").vector_unit.features <= (
        features := host.features()
    ):
        pytest.skip("needs AVX2")
    stand_in, translate = StandIn(), native.translate_kernel
    stand_in.is_permitted = host.system(host.triple()) != "linux"
    monkeypatch.setattr(native, "translate_kernel", lambda *a: stand_in.substituted(translate(*a)))
    monkeypatch.setattr(host, "features", lambda: features | FEATURES)
    monkeypatch.setattr(host, "_request_tiles", stand_in.permit)
    yield stand_in
    assert not stand_in.faults[:5]
    assert not stand_in.tiles, "a thread has not released its tiles"
