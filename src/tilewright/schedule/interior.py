"""Gives a loop's body a second copy, for the iterations that stay clear of every border.

for k in range(3):                          if 0 < i < n - 1:
    y += x[i + k - 1] if inside else 0  ->      for k in range(3): y += x[i + k - 1]
                                            else: (as before)
"""

from collections.abc import Iterator

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic
from tilewright.loops.expr import Call, Const, Expr
from tilewright.loops.rewrite import is_select, rewriter, subexpressions
from tilewright.loops.stmt import For, Stmt, Store, branch, map_expressions, statements_in
from tilewright.schedule.regions import range_of


def with_interior(body: Stmt) -> Stmt:
    inner = {statement.variable for statement in statements_in(body) if isinstance(statement, For)}
    always: dict[Expr, Expr] = {}  # for each test, when it holds throughout the body
    for test in _border_tests(body):
        if ends := range_of(test.operands[0], inner):
            always[test] = ends[1] < 0
    # A test that fails somewhere in every iteration would rule out the copy, so it stays.
    always = {test: holds for test, holds in always.items() if holds is not arithmetic.FALSE}
    drop = rewriter(lambda value: value, known=dict.fromkeys(always, arithmetic.TRUE))
    return branch(arithmetic.all_of(always.values()), map_expressions(body, drop), body)


def _border_tests(body: Stmt) -> Iterator[Expr]:
    """The comparisons of indices that must hold for a select to give more than a constant."""
    values = (statement.value for statement in statements_in(body) if isinstance(statement, Store))
    for choice in filter(is_select, (part for value in values for part in subexpressions(value))):
        pending = [choice.operands[0]] if isinstance(choice.operands[2], Const) else []
        while pending:
            match pending.pop():
                case Call(function="and", operands=tests):
                    pending += tests
                case Call(function="lt", operands=(left, _)) as test if left.dtype == INDEX:
                    yield test
