"""The tables of `run --profile`."""

import pytest
from rich.cells import cell_len

from tilewright.cli import timing
from tilewright.cli.steps import Profile
from tilewright.runtime.executable import StepTime
from tilewright.runtime.program import Step


def timed(symbol, template, milliseconds, operations, node="node", chain=1, shape=(4, 5)):
    step = Step(symbol, f"{template}(knob=1)", ("relu",) * chain, (node,) * chain, shape)
    return step, StepTime(milliseconds / 1000, operations)


def tables(*steps, width=120):
    """The words in each row of the totals, and of the slowest kernels."""
    parts = Profile(steps, 100e9, "2 threads").summary(width).split("\n\n")[:2]
    return [[line.split() for line in part.splitlines()[2:]] for part in parts]


def test_kinds_and_identical_kernels_are_added_up():
    kinds, slowest = tables(
        timed("a", "general", 1, 10**6),
        timed("b", "matmul", 2, 10**8, "first"),
        timed("c", "matmul", 3, 15 * 10**7),
        timed("b", "matmul", 2, 10**8, "second"),
    )
    assert kinds == [
        ["7.000", "87.5%", "50.0", "50%", "3", "cpu", "matmul"],
        ["1.000", "12.5%", "1.0", "1%", "1", "cpu", "general"],
        ["8.000", "100.0%", "43.9", "44%", "4", "total"],
    ]
    assert slowest[0] == ["4.000", "50.0%", "50.0", "50%", "2", "matmul", "4x5", "relu", "first"]
    assert [row[0] for row in slowest] == ["4.000", "3.000", "1.000"]


def test_only_the_slowest_ten_are_shown():
    _, slowest = tables(*(timed(f"k{n}", "matmul", n, 1, f"node{n}") for n in range(15)))
    assert [row[-1] for row in slowest] == [f"node{n}" for n in range(14, 4, -1)]


def test_a_rate_is_blank_without_a_count_of_operations():
    kinds, _ = tables(timed("a", "matmul", 3, 0), timed("b", "general", 1, 10**6))
    assert [row[2:] for row in kinds] == [
        ["1", "cpu", "matmul"],
        ["1.0", "1%", "1", "cpu", "general"],
        ["2", "total"],
    ]


def test_a_program_may_have_no_steps():
    assert tables() == [[["0.000", "0.0%", "0", "total"]], []]


@pytest.mark.parametrize("width", [80, 109, 110, 200])
@pytest.mark.parametrize("name", ["/encoder/layer.0", "層", "\x1b[2J"])
def test_the_summary_fits_the_terminal(name, width):
    node, shape = f"{name * 90}/End", ("(length + 240) // 320", *[1000] * 6)
    profile = Profile([timed("a", "winograd_input", 12345, 10**9, node, 50, shape)], 1e9, "a GPU")
    summary = profile.summary(width)
    assert max(map(cell_len, summary.splitlines())) <= width
    assert "?x1000" in summary and "relu+relu" in summary and "/End\n" in summary
    assert "\x1b" not in summary + profile.every_step()


def test_every_step_is_listed_on_request(tilewright, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "multiply_add_meter", lambda _: lambda: [1e9])
    monkeypatch.setenv("COLUMNS", "80")
    brief, full = (
        tilewright("run", "modèle.onnx", flag).out for flag in ("--profile", "--profile-steps")
    )
    assert max(map(len, brief.splitlines())) <= 80 and "Every step" not in brief
    summary, _, steps = full.partition("Every step:\n")
    (total,) = (line.split() for line in summary.splitlines() if line.endswith("total"))
    assert len(steps.splitlines()[1:]) == int(total[-2])
