"""The converters, one module for each family of operators. Importing them registers them."""

from tilewright.frontends.onnx.converters import (
    attention,
    elementwise,
    indexing,
    normalisation,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "attention",
    "elementwise",
    "indexing",
    "normalisation",
    "products",
    "reductions",
    "shapes",
    "windows",
]
