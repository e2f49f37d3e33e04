"""The converters, one module for each family of operators. Importing them registers them."""

from tilewright.frontends.onnx.converters import (
    elementwise,
    indexing,
    normalisation,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "elementwise",
    "indexing",
    "normalisation",
    "products",
    "reductions",
    "shapes",
    "windows",
]
