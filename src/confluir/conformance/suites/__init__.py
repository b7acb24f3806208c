"""The suites. Each module's `cases(sampling)` lists its cases, and leaves the work to when they run."""

from importlib import import_module
from importlib.util import find_spec

from confluir.conformance.cases import Case, Sampling
from confluir.errors import InputError
from confluir.frontends.torch_version import require_supported_torch

# The module of each, and the packages that it needs.
SUITES = {
    "opinfo": ("opinfo", ("torch", "expecttest")),
    "gradients": ("gradients", ("torch", "expecttest")),
    "onnx": ("onnx_nodes", ("onnx",)),
    "helion": ("helion_kernels", ("torch", "helion")),
    "models": ("models", ("torch", "transformers")),
    "benchmarks": ("benchmarks", ("torch",)),
}


def missing_packages(suite: str) -> list[str]:
    return [package for package in SUITES[suite][1] if find_spec(package) is None]


def cases_of(suite: str, sampling: Sampling) -> list[Case]:
    if missing := missing_packages(suite):
        raise InputError(f"the suite {suite} needs {' and '.join(missing)}; install Confluir's `conform` extra")
    if "torch" in SUITES[suite][1]:
        require_supported_torch()
    return import_module(f"{__name__}.{SUITES[suite][0]}").cases(sampling)
