"""What users add to the compiler: `python -m benchmarks.extensions [intrinsic | hybrid | vta]`.

The two sides of each ratio take turns in this process, and the median of the turns' ratios counts.
"""

import ctypes
import runpy
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from benchmarks import quantise, zoo
from tilewright import te, vta
from tilewright.target import Machine
from tilewright.te.hybrid import output_tensor

RANDOM = np.random.default_rng(0)
_TURNS, _TURN_SECONDS = 21, 0.03


def relative_times(ours, *others):
    """Our time over each other's."""

    def seconds(call):
        start, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < _TURN_SECONDS:
            call()
            count += 1
        return spent / count

    turns = [[seconds(call) for call in (ours, *others)] for _ in range(_TURNS)]
    return [statistics.median(turn[0] / turn[n] for turn in turns) for n in range(1, len(turns[0]))]


def one_node(operator, domain, left, right):
    graph = helper.make_graph(
        [helper.make_node(operator, ["a", "b"], ["c"], domain=domain)],
        operator,
        [helper.make_tensor_value_info("a", TensorProto.FLOAT, left.shape)],
        [helper.make_empty_tensor_value_info("c")],
        [numpy_helper.from_array(right, "b")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def intrinsic():
    """As a custom operator, so that its weights are packed when compiling, like the template's."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/te/tensorize.py"))
    columns = 64 if Machine("llvm").lanes("float32") == 16 else 16
    print(
        "| Product | Intrinsic | Speed against `Matmul` | Against the default |\n|---|---|--:|--:|"
    )
    for rows, depth, width in ((1024, 1024, 1024), (384, 768, 3072), (3136, 256, 64)):
        a, b = (RANDOM.standard_normal(s, np.float32) for s in ((rows, depth), (depth, width)))
        templates = [tw.compile(one_node("MatMul", "", a, b), opt_level=level) for level in (2, 3)]
        for code in ("in_vectors", "in_c"):
            schedule = partial(example["product"], intrinsic=example[code], columns=columns)
            tw.custom_operator("example", "Product")(schedule)
            own = tw.compile(one_node("Product", "example", a, b))
            np.testing.assert_allclose(own.run({"a": a})["c"], a @ b, atol=1e-3)
            ratios = relative_times(*(partial(each.run, {"a": a}) for each in (own, *templates)))
            speeds = " | ".join(f"{1 / ratio:.0%}" for ratio in ratios)
            print(f"| {rows}x{depth}x{width} | `{code}` | {speeds} |", flush=True)


@te.hybrid.script
def product(a, b):
    y = output_tensor(a.shape)
    for i in range(a.shape[0]):
        for j in range(a.shape[0]):
            y[i, j] = 0.0
        for k in range(a.shape[0]):
            for j in range(a.shape[0]):
                y[i, j] += a[i, k] * b[k, j]
    return y


@te.hybrid.script
def blur(a, b):
    y = output_tensor((a.shape[0] - 2, a.shape[0] - 2))
    for i in range(a.shape[0] - 2):
        for j in range(a.shape[0] - 2):
            total = 0.0
            for u in range(3):
                for v in range(3):
                    total += a[i + u, j + v] * b[u, v]
            y[i, j] = total
    return y


@te.hybrid.script
def running_peak(a, b):
    y = output_tensor(a.shape)
    for i in range(a.shape[0]):
        peak = 0.0
        for j in range(a.shape[0]):
            peak = max(a[i, j], peak * 0.5)
            y[i, j] = peak
    return y


@te.hybrid.script
def warping(a, b):
    y = output_tensor(a.shape)
    for j in range(a.shape[0]):
        y[0, j] = a[0, j]
    for i in range(1, a.shape[0]):
        y[i, 0] = a[i, 0]
        for j in range(1, a.shape[0]):
            y[i, j] = a[i, j] + min(y[i - 1, j], y[i - 1, j - 1], y[i, j - 1])
    return y


@te.hybrid.script
def triangle(a, b):
    y = output_tensor((a.shape[0],))
    for i in range(a.shape[0]):
        total = 0.0
        for j in range(i):
            total += a[i, j] * b[i, j]
        y[i] = total
    return y


@te.hybrid.script
def histogram(a, b):
    y = output_tensor((256,))
    for i in range(256):
        y[i] = 0.0
    for i in range(a.shape[0]):
        for j in range(a.shape[0]):
            y[np.int32(a[i, j] * 256)] += b[i, j]
    return y


_SQUARE = "for (long i = 0; i < n; i++)"
IN_C = {
    product: f"""{_SQUARE} {{
        for (long j = 0; j < n; j++) y[i * n + j] = 0;
        for (long k = 0; k < n; k++)
            for (long j = 0; j < n; j++) y[i * n + j] += a[i * n + k] * b[k * n + j];
    }}""",
    blur: """for (long i = 0; i < n - 2; i++) for (long j = 0; j < n - 2; j++) {
        float total = 0;
        for (long u = 0; u < 3; u++)
            for (long v = 0; v < 3; v++) total += a[(i + u) * n + j + v] * b[u * n + v];
        y[i * (n - 2) + j] = total;
    }""",
    running_peak: f"""{_SQUARE} {{
        float peak = 0;
        for (long j = 0; j < n; j++)
            y[i * n + j] = peak = peak * 0.5f > a[i * n + j] ? peak * 0.5f : a[i * n + j];
    }}""",
    warping: """for (long j = 0; j < n; j++) y[j] = a[j];
    for (long i = 1; i < n; i++) {
        y[i * n] = a[i * n];
        for (long j = 1; j < n; j++) {
            float least = y[(i - 1) * n + j];
            if (y[(i - 1) * n + j - 1] < least) least = y[(i - 1) * n + j - 1];
            if (y[i * n + j - 1] < least) least = y[i * n + j - 1];
            y[i * n + j] = a[i * n + j] + least;
        }
    }""",
    triangle: f"""{_SQUARE} {{
        float total = 0;
        for (long j = 0; j < i; j++) total += a[i * n + j] * b[i * n + j];
        y[i] = total;
    }}""",
    histogram: f"""for (long i = 0; i < 256; i++) y[i] = 0;
    {_SQUARE} for (long j = 0; j < n; j++) y[(int)(a[i * n + j] * 256)] += b[i * n + j];""",
}


def compiled_c(compiler, loops, folder, name):
    source = Path(folder, f"{name}.c")
    parameters = "const float *restrict a, const float *restrict b, float *restrict y, long n"
    source.write_text(f"void kernel({parameters}) {{ {loops} }}", encoding="ascii")
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-o", library := source.with_suffix(".so")]
    subprocess.run([*compiler, source, *flags], check=True)
    return ctypes.CDLL(library).kernel


def hybrid():
    """On one thread, with a size that neither side knows when compiling."""
    compilers = {"Clang": [sys.executable, "-m", "ziglang", "cc"]}
    compilers |= {"GCC": ["gcc"]} if shutil.which("gcc") else {}
    print(f"| Script | Time against {' | '.join(compilers)} |\n|---|{'--:|' * len(compilers)}")
    with TemporaryDirectory() as folder:
        for script, loops in IN_C.items():
            size = 400 if script is product else 1000
            a, b = RANDOM.random((2, size, size), np.float32)
            inputs = [te.placeholder(shape) for shape in 2 * [(te.var(),) * 2]]
            kernel = te.build(te.create_schedule(y := script(*inputs)), [*inputs, y], threads=1)
            shape = script(*(te.placeholder(a.shape) for _ in inputs)).shape
            kernel(a, b, ours := np.empty(shape, np.float32))
            expected, calls = ours.copy(), []
            for name, compiler in compilers.items():
                function = compiled_c(compiler, loops, folder, name + script.__name__)
                calls.append(
                    partial(function, a.ctypes, b.ctypes, ours.ctypes, ctypes.c_long(size))
                )
                ours[...] = 0
                calls[-1]()
                np.testing.assert_allclose(ours, expected, rtol=1e-4)
            ratios = relative_times(partial(kernel, a, b, ours), *calls)
            print(
                f"| `{script.__name__}` | {' | '.join(f'{x:.2f}x' for x in ratios)} |", flush=True
            )


def accelerator():
    feed = zoo.sample_inputs("resnet18")
    with TemporaryDirectory() as folder:
        quantise.statically(
            zoo.model_path("resnet18"), path := Path(folder, "int8.onnx"), reduce_range=False
        )
        start = time.perf_counter()
        module = tw.compile(path, target="vta")
        compiled = time.perf_counter()
        vta.simulator.clear_stats()
        found = module.run(feed)
        ran = time.perf_counter()
        np.testing.assert_equal(found, tw.compile(path).run(feed))
    steps = module._compiled.program.steps
    places = [step.place for step in steps if "convolution" in step.operators]
    print(
        f"ResNet-18 in int8 compiles for VTA in {compiled - start:.1f} s and runs in "
        f"{ran - compiled:.1f} s, with {places.count('vta')} of its {len(places)} convolutions on "
        f"the simulator. Its outputs are the CPU's.\n{vta.simulator.stats()}"
    )


if __name__ == "__main__":
    parts = {"intrinsic": intrinsic, "hybrid": hybrid, "vta": accelerator}
    for part in sys.argv[1:] or parts:
        parts[part]()
        print()
