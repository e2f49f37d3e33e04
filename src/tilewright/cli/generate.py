"""`tilewright generate`."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import typer

from tilewright import console
from tilewright.cli import options
from tilewright.errors import Error
from tilewright.language.model import LanguageModel
from tilewright.language.sampling import Sampling

# What would send commands to a terminal. Tabs, and the joiners within emoji, are text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _WatchedModel(LanguageModel):
    _watcher = staticmethod(console.progress)


def generate(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A decoder's folder, or its name on the hub.")
    ],
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Leave it out to chat.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="'int8' or 'int4', to quantise a float model.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=0, help="The default is as many as the context holds.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="At 0 the best token is taken.")] = 0,
    top_k: Annotated[int | None, typer.Option(help="Draw among this many of the best.")] = None,
    top_p: Annotated[
        float, typer.Option(help="Draw among the fewest whose probabilities add up to this.")
    ] = 1,
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, tokens are less likely to come again.")
    ] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="A string that ends the text. May be repeated.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    threads: options.Threads = None,
    target: options.Target = None,
    device: options.Device = None,
) -> None:
    """Answer a prompt with a language model, or chat with it."""
    # Checked before the first start's long wait.
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty, seed)
    model = _WatchedModel(source, weights, threads, target=target or "llvm", device=device)
    settings = {"max_tokens": max_tokens, "stop": stop or None, "raw": raw, **vars(sampling)}

    def answer(prompt: Any) -> str:
        return _shown(model.generate(prompt, **settings))

    if prompt is not None:
        answer(prompt)
    elif model._is_for_chat and not raw:
        _chat(answer)
    else:
        _take_turns_on_one_text(answer)


def _chat(answer: Callable[[Any], str]) -> None:
    messages = []
    for line in _lines():
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": answer(messages)})


def _take_turns_on_one_text(answer: Callable[[Any], str]) -> None:
    text = ""
    for line in _lines():
        text += f"{line}{answer(text + line)}\n"


def _lines() -> Iterator[str]:
    """Those that are not blank. Standard output holds nothing but the answers."""
    if sys.stdin is None:
        raise Error("There is no standard input to chat on. Give a prompt.")
    if is_typed := sys.stdin.isatty():
        console.note("Type a message. Ctrl-D or Ctrl-C ends the chat.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise Error(f"The input is not {error.encoding} text. Convert it.") from None
        if not line:
            break
        if (line := line.removeprefix("\ufeff").rstrip("\r\n")).strip():
            yield line
    if is_typed:
        console.note("")


def _shown(pieces: Iterable[str]) -> str:
    """Prints the text as it comes, and ends its line even if it is cut short."""
    text, is_terminal = "", sys.stdout.isatty()
    try:
        for piece in pieces:
            text += piece
            safe = _CONTROLS.sub(lambda m: console.printable(m[0]), piece) if is_terminal else piece
            print(safe, end="", flush=True)
    finally:
        console.say()
    return text
