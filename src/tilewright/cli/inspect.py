"""`tilewright inspect`."""

from tilewright.cli import console, options
from tilewright.cli.timing import STEP_HEADER, step_cells
from tilewright.errors import Error
from tilewright.runtime.archive import is_archive
from tilewright.runtime.memory import format_bytes


def inspect(
    file: options.File,
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    opt_level: options.OptLevel = None,
) -> None:
    """Show a model's inputs, outputs, kernels and memory."""
    shapes = options.parse_shapes(input_shapes)
    if shapes and is_archive(file):
        raise Error(f"{file} is compiled already, so --input-shapes cannot apply. Drop it.")
    model = options.opened(file, target, shapes, opt_level, None)
    for title, infos in (("Inputs", model.inputs), ("Outputs", model.outputs)):
        console.say("\n  ".join([title, *map(str, infos)]))
    program = model.program
    platform, distinct = program.platform, len({step.symbol for step in program.steps})
    console.say(f"Target\n  {platform.target} on {platform.triple}")
    if platform.features:
        console.say(f"  needs {', '.join(platform.features)}")
    arena = program.arena_bytes
    console.say(
        f"Memory\n  weights: {format_bytes(sum(map(len, program.weights)))}\n"
        f"  code: {format_bytes(sum(map(len, program.objects)))}\n"
        f"  intermediate tensors: {'set by the sizes' if arena is None else format_bytes(arena)}"
    )
    console.say(f"Kernels: {len(program.steps)} calls of {distinct} distinct ones")
    rows = [[number, *step_cells(step)] for number, step in enumerate(program.steps, start=1)]
    console.table(["step", *STEP_HEADER], rows, numeric=[0])
