"""Finds the programs and devices that tests need. Users may lack them, but CI must not."""

import ctypes.util
import importlib.metadata
import os
import shutil
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.runtime.devices.opening import open_device


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require(program):
    return shutil.which(program) or missing(program)


def require_cuda_extra():
    try:
        importlib.metadata.version("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        if sys.platform == "darwin":
            pytest.skip("NVIDIA has no wheels for macOS")
        missing("the cuda extra")


def require_stand_in():
    if sys.platform != "linux":
        pytest.skip("the stand-in for CUDA's driver is an ELF library")
    require("g++")


def has_real_cuda():
    return ctypes.util.find_library("nvcuda" if os.name == "nt" else "cuda") is not None


def register_intel_runtime(folder):
    """The intel-opencl-rt wheel does not say where it is, so add it to the system's drivers."""
    library = Path(sys.prefix, "lib/libintelocl.so")
    if library.exists() and "OCL_ICD_VENDORS" not in os.environ:
        for entry in Path("/etc/OpenCL/vendors").glob("*.icd"):
            shutil.copy(entry, folder)
        (folder / "wheel.icd").write_text(str(library))
        os.environ["OCL_ICD_VENDORS"] = str(folder)


def opencl_options(platform, target="opencl"):
    try:
        open_device("opencl", platform)
    except tw.Error:
        missing(f"the OpenCL platform {platform}")
    return {"target": target, "device": platform}
