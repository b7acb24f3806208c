"""A convolution whose output is cut into squares."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import Load
from confluir.codegen.kernels.contraction.kernel import ContractionKernel, Panels
from confluir.codegen.kernels.steps import Fused
from confluir.codegen.kernels.winograd.matrices import TAPS
from confluir.formula import Size, ceildiv


@dataclass(frozen=True)
class Squares:
    side: int
    images: Size
    height: Size
    width: Size
    channels: Size

    @property
    def points(self) -> int:
        return (self.side + TAPS - 1) ** 2

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        return self.images, ceildiv(self.height, self.side), ceildiv(self.width, self.side)


@dataclass(frozen=True)
class WinogradKernel(Fused):
    direct: ContractionKernel  # for its epilogue, and for the squares that the transforms would spoil
    squares: Squares
    strides: tuple[Size, Size]  # of the input's rows and columns
    panels: Panels  # the transformed weights, as [panel, point, channel, column]
    magnitudes: Load  # the first of [image, row, column]: how much each pixel can add to an output, as a float's bits
