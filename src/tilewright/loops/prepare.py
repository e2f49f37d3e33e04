"""The passes that take a scheduled function to the form that a back end translates."""

from dataclasses import replace

from tilewright.dtypes import HALVES
from tilewright.loops.elementary import approximate_functions
from tilewright.loops.expand import expand_loops
from tilewright.loops.memory import flatten_buffers, place_temporaries
from tilewright.loops.registers import promote_accumulators
from tilewright.loops.stmt import Function
from tilewright.loops.verify import verify
from tilewright.loops.words import read_whole_words
from tilewright.target import Machine


def prepare(function: Function, machine: Machine, has_words: bool = False) -> Function:
    # Flattening comes first: it cancels the divisions of fused loops once, not in every copy.
    function = place_temporaries(flatten_buffers(function))
    body = read_whole_words(function.body) if has_words else function.body
    unit = machine.vector_unit
    halves = ("bfloat16",) if unit.converts_float16 else HALVES
    body = approximate_functions(body, halves, packs_bytes=unit.architecture == "x86_64")
    body = expand_loops(body, machine)
    function = replace(function, body=promote_accumulators(body))
    verify(function)
    return function
