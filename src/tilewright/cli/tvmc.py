"""The flags that only tvmc's users need, and what they come to here."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import typer

from tilewright import console
from tilewright.errors import Error

T = TypeVar("T")

ModelFormat = Annotated[
    str | None, typer.Option("--model-format", help="onnx or relay, if the file does not show it.")
]
DesiredLayout = Annotated[
    str | None, typer.Option("--desired-layout", help="tvmc's. The compiler chooses the layouts.")
]
DisabledPass = Annotated[
    str, typer.Option("--disabled-pass", help="TVM's names, such as AlterOpLayout,FoldScaleAxis.")
]
PassConfig = Annotated[
    list[str] | None, typer.Option("--pass-config", metavar="NAME=VALUE", help="tvmc's hints.")
]
CrossCompiler = Annotated[
    str | None,
    typer.Option("--cross-compiler", "--cross-compiler-options", help="tvmc's. None is needed."),
]

_TARGET_FLAG = re.compile(r"--target(?:-(host|[a-z]+-[\w-]+))?(?:=(.*))?", re.DOTALL)
_DEVICE_KINDS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "cl": "opencl"}


def with_one_target(words: Sequence[str]) -> list[str]:
    """Folds --target-host and each --target-KIND-OPTION into --target."""
    matches = [_TARGET_FLAG.fullmatch(word) for word in words]
    if not any(m and m[1] for m in matches) or words[0] not in ("compile", "tune", "run"):
        return list(words)
    from tilewright.tvm.target import Target, own_target  # loads the compiler, which is slow

    pending, others, flags = list(words), [], {}
    while pending:
        if not (match := _TARGET_FLAG.fullmatch(word := pending.pop(0))):
            others.append(word)
        elif match[2] is None and not pending:
            raise Error(f"{word} needs a value.")
        else:
            flags[match[1] or ""] = pending.pop(0) if match[2] is None else match[2]
    # As in "cuda, llvm", a second target is the host.
    target, host, *_ = *re.split(r",\s*(?=llvm\b)", flags.pop("", "llvm")), None
    texts = {"target": target, "host": flags.pop("host", host or "llvm")}
    for flag, value in flags.items():
        kind, option = flag.split("-", 1)
        owner = next((role for role in texts if Target(texts[role]).kind.name == kind), None)
        if owner is None:
            raise Error(f"--target-{flag} is for the target {kind}, but --target is {target!r}.")
        texts[owner] += f" -{option}={value}"
    return [*others, "--target", str(own_target(Target(texts["target"], texts["host"])))]


def check_layout(layout: str | None) -> None:
    """tvmc's flag changes only what lies between the model's inputs and outputs."""
    if layout is not None:
        console.note(f"Layouts are chosen by the compiler, so {layout} is not needed.")


def pass_switches(disabled: str, settings: Sequence[str] | None) -> dict[str, bool]:
    if not (disabled or settings):
        return {}
    from tilewright.tvm.transform import PassContext, switches

    config: dict[str, Any] = {}
    for name, equals, value in (setting.partition("=") for setting in settings or ()):
        if not equals:
            raise Error(f"Write --pass-config as NAME=VALUE, not {name!r}.")
        config[name.strip()] = value.strip().lower() not in ("false", "0")
    names = disabled.replace(",", " ").split()
    for name in names:
        if not switches(PassContext(disabled_pass=[name])):
            console.note(f"Tilewright has no pass like {name} that could be switched off.")
    return switches(PassContext(disabled_pass=names, config=config))


def device_kind(device: str | None) -> str | None:
    """The kind that tvmc's --device names, or None for the number or the name of a GPU."""
    name = (device or "").lower()
    if name in ("metal", "vulkan", "rocm"):
        raise Error(f"Tilewright has no {name} devices. Use cpu, cuda or cl.")
    return _DEVICE_KINDS.get(name)


def chosen_tasks(text: str, tasks: Sequence[T]) -> list[T]:
    """`text` is like "0,2", "3-5", "3-" or "all"."""
    numbers: set[int] = set()
    for part in text.lower().replace("all", "-").split(","):
        match = re.fullmatch(r"([0-9]{0,9})(-?)([0-9]{0,9})", part := part.strip())
        if not match or not part or any(int(n) >= len(tasks) for n in match.group(1, 3) if n):
            raise Error(
                f"Cannot choose the tasks {part!r} among {len(tasks)}, which are numbered from 0. "
                "Write 0,2 or 3-5, and see them with --tasks list."
            )
        first = int(match[1] or 0)
        numbers.update(range(first, int(match[3] or len(tasks) - 1) + 1) if match[2] else [first])
    return [tasks[number] for number in sorted(numbers)]
