"""Helion kernels as MLIR, and on the CPU. Importing this module enables `@helion.kernel(backend="confluir")`."""

# ruff: noqa: E402
from confluir.errors import require_extra
from confluir.frontends.torch_version import require_supported_torch

require_extra("helion", "torch", "helion")
require_supported_torch()

from confluir.frontends.helion.backend import register_backend
from confluir.helion.host_code import compile_config
from confluir.helion.printing import generate_mlir, to_code, validate_with_helion_opt
from confluir.helion.tuning import autotune

__all__ = ["generate_mlir", "validate_with_helion_opt"]

register_backend(compile_config, to_code, autotune)
