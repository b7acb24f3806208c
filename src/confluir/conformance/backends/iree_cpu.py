"""IREE on the CPU, as an example of an outside backend: `pip install iree-base-compiler iree-base-runtime`.

Each half is imported where it is used, so that a device which runs a bundle needs only the runtime.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

name = "iree"
ir = ("linalg-on-tensors", "tosa", "stablehlo", "torch")

_INPUT_TYPES = {"linalg-on-tensors": "none", "tosa": "tosa", "stablehlo": "stablehlo", "torch": "torch"}
_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]


def compile(module: Path, ir: str) -> bytes:
    try:
        return _build(module, ir, _FLAGS)
    except RuntimeError as error:
        if "undefined symbol" not in str(error):
            raise
    # IREE's own loader has no libm, in which most functions of f64 are.
    return _build(module, ir, [*_FLAGS, "--iree-llvmcpu-link-embedded=false", "--iree-opt-const-eval=false"])


def _build(module: Path, ir: str, flags: list[str]) -> bytes:
    from iree import compiler

    try:
        return compiler.compile_file(str(module), input_type=_INPUT_TYPES[ir], extra_args=flags)
    except compiler.CompilerToolError as error:
        # The diagnostics stand between an exit code and the command line.
        diagnostics = str(error).partition("Diagnostics:")[2].partition("Invoked with:")[0].strip()
        raise RuntimeError(diagnostics or str(error)) from None


def load(artifact: bytes) -> Any:
    from iree import runtime

    config = runtime.Config("local-sync" if os.environ.get("CONFLUIR_NUM_THREADS") == "1" else "local-task")
    return runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, artifact), config)["main"]


def run(function: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
    results = function(*inputs)
    listed = results if isinstance(results, tuple | list) else [] if results is None else [results]
    return [np.array(result.to_host()) for result in listed]
