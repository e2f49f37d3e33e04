"""`tilewright run` on a fleet: this machine compiles, and a worker runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.cli.options import Flags
from tilewright.cli.sources import Source
from tilewright.cli.timing import Errand
from tilewright.errors import Error
from tilewright.runtime.archive import is_archive
from tilewright.runtime.memory import Array
from tilewright.runtime.pool import thread_count
from tilewright.runtime.program import Program, TensorInfo
from tilewright.runtime.versions import runnable
from tilewright.tuner.places import Place, machine_of
from tilewright.tuner.worker import Failed

Results = tuple[dict[str, Array], list[str]]


def run_on_fleet(
    place: Place,
    source: Source,
    flags: Flags,
    fill: Callable[[Sequence[TensorInfo]], Mapping[str, Array]],
    errand: Errand,
) -> Results:
    with place.opened() as devices:
        if not is_archive(source.path):
            machine, threads = machine_of(
                devices, flags.target or "llvm", flags.device, flags.threads
            )
            flags = replace(flags, machine=machine, threads=threads)
        program = flags.opened(source).whole_program()
        arguments = (program, fill(program.inputs), flags.threads, flags.device, errand)
        try:
            return devices.call(math.inf, _run_here, *arguments)
        except Failed as failed:
            raise Error(f"The run failed on the worker.\n{failed.failure}") from None


def _run_here(
    program: Program,
    feed: Mapping[str, Array],
    threads: int | None,
    device: str | None,
    errand: Errand,
) -> Results:
    return errand.run(runnable(program.resident(), thread_count(threads), device), feed)
