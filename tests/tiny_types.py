"""The types of 8 bits or fewer: awkward values, and what each should become."""

import ml_dtypes
import numpy as np
from models import Net
from onnx import helper

INTEGERS = ["int4", "uint4", "int2", "uint2"]
EIGHT_BITS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = [*EIGHT_BITS, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
POWERS = "float8_e8m0fnu"
TYPES = [*INTEGERS, *FLOATS, POWERS]


def element(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def limits(dtype):
    return (ml_dtypes.iinfo if dtype in INTEGERS else ml_dtypes.finfo)(dtype)


def every_code(dtype):
    return np.arange(2 ** limits(dtype).bits, dtype=np.uint8).view(dtype)


def awkward_values(dtype, source):
    """Every value and every tie, those beyond the ends, and the neighbours of all these."""
    values = every_code(dtype).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, [2 * values[-1] - values[-2], 2 * values[-1]])
    extremes = [0, values[0] / 2, np.finfo(source).max, np.inf, np.nan]
    with np.errstate(over="ignore"):
        values = np.concatenate([values, (values[1:] + values[:-1]) / 2, extremes]).astype(source)
        values = np.concatenate([values, *(np.nextafter(values, end) for end in (0, np.inf))])
    return np.concatenate([values, -values])


def nearest_float(x, dtype, saturate):
    """By search, since ml_dtypes rounds float64 twice. It knows what the special values become."""
    values = every_code(dtype).astype(np.float64)[: 2 ** (limits(dtype).bits - 1)]
    values = values[np.isfinite(values)]
    ladder = np.append(values, 2 * values[-1] - values[-2])  # the last rung overflows
    size = np.minimum(np.abs(x.astype(np.float64)), ladder[-1])
    gaps = np.abs(size[:, None] - ladder)
    is_nearest = gaps == gaps.min(axis=1, keepdims=True)
    rung = np.argmax(is_nearest * (2 - np.arange(len(ladder)) % 2), axis=1)
    size = np.append(values, values[-1] if saturate else np.inf)[rung]
    size[np.isnan(x)] = np.nan if dtype in EIGHT_BITS else 0
    return np.copysign(size, x).astype(dtype)


def nearest_power(x, dtype, saturate, round_mode):
    x = x.astype(np.float64)
    inside = np.clip(x, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(inside)
    goes_up = {"down": False, "nearest": fraction >= 0.75, "up": fraction > 0.5}[round_mode]
    is_kept = ~np.isnan(x) if saturate else inside == x
    return np.where(is_kept, exponent + 126 + goes_up, 255).astype(np.uint8).view(dtype)


def nearest_integer(x, dtype):
    x = np.nan_to_num(x.astype(np.float64), nan=99).clip(-99, 99)
    whole = np.trunc(x) + np.trunc(2 * (x - np.trunc(x)))
    fits = (whole >= limits(dtype).min) & (whole <= limits(dtype).max)
    return np.where(fits, whole, 0).astype(np.int8).astype(dtype)


def cast_rules(dtype):
    modes = [{"round_mode": mode} for mode in ("up", "down", "nearest")]
    rules = [{"saturate": n} | m for n in (0, 1) for m in (modes if dtype == POWERS else [{}])]
    return [{}] if dtype in INTEGERS else rules


def every_cast(dtype, sources, as_constants=False):
    """A model that casts from and to the type in every way, its feed, and the right results."""
    net, expected = Net(28), {}
    given = net.constant if as_constants else net.input
    codes = every_code(dtype)
    stored = given(codes)
    for target in sources:
        with np.errstate(over="ignore"):
            expected[net.Cast(stored, to=element(target))] = codes.astype("f8").astype(target)
        x = awkward_values(dtype, target)
        name = given(x)
        nearest = {POWERS: nearest_power} | dict.fromkeys(INTEGERS, nearest_integer)
        for attributes in cast_rules(dtype):
            y = net.Cast(name, to=element(dtype), **attributes)
            expected[y] = nearest.get(dtype, nearest_float)(x, dtype, **attributes)
    return net.model(*expected), net.feed, expected


def assert_identical(actual, expected):
    """Bit for bit, but that one NaN is as good as another."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        found = actual[name]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        is_number = ~np.isnan(wanted.astype(np.float64))
        assert np.isnan(found[~is_number].astype(np.float64)).all(), name
        bits = (array[is_number].view(f"u{array.itemsize}") for array in (found, wanted))
        np.testing.assert_array_equal(*bits, name)
