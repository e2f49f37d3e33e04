"""The folder of models, and how a missing one gets there."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent / "models"


def exported(name, batch=1):
    """`batch` is a number, or "open"."""
    path = FOLDER / f"{name}-{batch}.onnx"
    if not path.exists():
        make("benchmarks.export", name, str(batch), path)
    return path


def make(script, *arguments):
    """In a process of its own, so that torch's threads and memory stay out of any measurement."""
    FOLDER.mkdir(exist_ok=True)
    command = [sys.executable, "-m", script, *arguments]
    subprocess.run(command, check=True, cwd=FOLDER.parent.parent, stdout=sys.stderr)
