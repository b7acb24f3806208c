"""The families of kernels. A node goes to the first that matches it."""

from typing import Any

from confluir.codegen.kernels import (
    attention,
    contraction,
    elimination,
    fourier,
    loops,
    plain,
    region,
    scan,
    scatter,
    segments,
    sort,
    winograd,
)
from confluir.codegen.kernels.family import Family

FAMILIES: list[Family[Any, Any, Any]] = [
    scan.FAMILY,
    scatter.FAMILY,
    sort.FAMILY,
    segments.FAMILY,
    fourier.FAMILY,
    elimination.FAMILY,
    attention.FAMILY,
    winograd.FAMILY,
    contraction.FAMILY,
    region.FAMILY,
    plain.FAMILY,
    loops.FAMILY,
]
