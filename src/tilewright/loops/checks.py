"""Checks that fail with a message of their own, such as one that names a line of a script."""

from dataclasses import replace

from tilewright.loops import arithmetic, calls, index
from tilewright.loops.expr import Call, Expr
from tilewright.loops.rewrite import rewriter
from tilewright.loops.stmt import Evaluate, Function, Stmt, branch, map_expressions
from tilewright.runtime.abi import CODES_PER_STEP, FIRST_MESSAGE


def asserting(condition: Expr, message: str, body: Stmt) -> Stmt:
    """`body` if the condition holds. Otherwise the kernel fails."""
    failure = arithmetic.checked(index.of(-1), 1, calls.text(message))
    return branch(condition, body, Evaluate(failure))


def with_numbered_messages(function: Function) -> tuple[Function, tuple[str, ...]]:
    """A kernel reports a number. Gives the message of each, from `FIRST_MESSAGE` on."""
    codes: dict[str, int] = {}

    def number(value: Expr) -> Expr:
        match value:
            case Call(function="checked", operands=(position, size, code)) if calls.is_text(code):
                message = calls.text_of(code)
                if message not in codes and FIRST_MESSAGE + len(codes) >= CODES_PER_STEP - 1:
                    message = "An index is out of range, or an assertion has failed."
                own = codes.setdefault(message, FIRST_MESSAGE + len(codes))
                return Call("checked", (position, size, index.of(own)), value.dtype)
        return value

    body = map_expressions(function.body, rewriter(number, lambda value: value.may_fail))
    return replace(function, body=body), tuple(codes)
