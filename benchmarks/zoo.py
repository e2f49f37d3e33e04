"""The benchmark models. Each is exported on first use, and kept in benchmarks/models."""

import subprocess
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "models"
CNNS = ("resnet18", "resnet50", "mobilenetv2")


def model_path(name, batch=1):
    """`batch` is a number, or "open"."""
    path = FOLDER / f"{name}-{batch}.onnx"
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        # In a process of its own, so that torch's threads and memory stay out of any measurement.
        command = [sys.executable, "-m", "benchmarks.export", name, str(batch), path]
        subprocess.run(command, check=True, cwd=FOLDER.parent.parent, stdout=sys.stderr)
    return path


def sample_inputs(name, batch=1):
    random = np.random.default_rng(0)
    return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}
