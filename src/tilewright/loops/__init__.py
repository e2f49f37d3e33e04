"""The loop IR: expressions, statements, and the passes that prepare them for a back end."""

# Expressions and their constructors refer to each other, and must load in this order.
from tilewright.loops import expr as expr
