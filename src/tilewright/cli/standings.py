"""Puts the times of a race into words."""

import statistics
from collections.abc import Sequence

from tilewright import console
from tilewright.cli.contenders import OURS, THEIRS
from tilewright.turns.race import ratios


def standings(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """From each engine's seconds by turn."""
    medians = {OURS: statistics.median(ours), THEIRS: statistics.median(theirs)}
    rows = ((name, f"{seconds * 1000:.4f}") for name, seconds in medians.items())
    low, speedup, high = statistics.quantiles(ratios(ours, theirs), method="inclusive")
    lines = [
        console.tabulated(("engine", "median (ms)"), rows, numeric=[1]),
        f"Speed-up: {speedup:.2f}x. The middle half of {len(ours)} turns gave "
        f"{low:.2f}x to {high:.2f}x.",
        _verdict(speedup, is_clear=not low <= 1 <= high),
    ]
    return "\n".join(lines)


def _verdict(speedup: float, is_clear: bool) -> str:
    winner, loser, lead = (OURS, THEIRS, speedup) if speedup > 1 else (THEIRS, OURS, 1 / speedup)
    if round(lead, 2) == 1:
        return "They are equally fast."
    doubt = "" if is_clear else ", which is within the noise"
    return f"{winner} is faster: {lead:.2f} times as fast as {loser}{doubt}."
