"""Runs functions through the back end for torch.compile. Importing it skips without torch."""

import tomllib
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pytest

pytest.importorskip("onnxscript")
torch = pytest.importorskip("torch")


@contextmanager
def fresh_inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(function, **options):
    """Through the entry point as the project declares it, whatever is installed."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    group = "torch_dynamo_backends"
    declared = project["project"]["entry-points"][group]["tilewright"]
    backend = metadata.EntryPoint("tilewright", declared, group).load()
    return torch.compile(function, backend=backend, **options)


def assert_close(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True, **options)


def check(function, *arguments, **options):
    actual = compiled(function, **options)(*arguments)
    assert_close(actual, function(*arguments), check_stride=True)
    return actual
