"""Tilewright compiles neural networks to native code."""

from tilewright.api import compile, custom_operator, export, load, tune
from tilewright.errors import Error
from tilewright.language.model import LanguageModel
from tilewright.runtime.module import Module
from tilewright.target import Target

__all__ = [
    "Error",
    "LanguageModel",
    "Module",
    "Target",
    "compile",
    "custom_operator",
    "export",
    "load",
    "tune",
]
