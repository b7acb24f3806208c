"""Activations and dropout."""

from typing import Any

from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn import init
from confluir.pi.nn.layer import Unary, new_parameter, shown
from confluir.pi.nn.module import Module


class _MaybeInPlace(Unary):
    inplace: bool = False


class ReLU(_MaybeInPlace, function=F.relu):
    pass


class ReLU6(_MaybeInPlace, function=F.relu6):
    pass


class SELU(_MaybeInPlace, function=F.selu):
    pass


class SiLU(_MaybeInPlace, function=F.silu):
    pass


class Mish(_MaybeInPlace, function=F.mish):
    pass


class Hardsigmoid(_MaybeInPlace, function=F.hardsigmoid):
    pass


class Hardswish(_MaybeInPlace, function=F.hardswish):
    pass


class LeakyReLU(Unary, function=F.leaky_relu):
    negative_slope: float = 0.01
    inplace: bool = False


class ELU(Unary, function=F.elu):
    alpha: float = 1.0
    inplace: bool = False


class CELU(Unary, function=F.celu):
    alpha: float = 1.0
    inplace: bool = False


class Hardtanh(Unary, function=F.hardtanh):
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False


class Threshold(Unary, function=F.threshold):
    threshold: float
    value: float
    inplace: bool = False


class GELU(Unary, function=F.gelu):
    approximate: str = "none"


class GLU(Unary, function=F.glu):
    dim: int = -1


class Softplus(Unary, function=F.softplus):
    beta: float = 1.0
    threshold: float = 20.0


class Hardshrink(Unary, function=F.hardshrink):
    lambd: float = 0.5


class Softshrink(Unary, function=F.softshrink):
    lambd: float = 0.5


class Sigmoid(Unary, function=F.sigmoid):
    pass


class LogSigmoid(Unary, function=F.logsigmoid):
    pass


class Tanh(Unary, function=F.tanh):
    pass


class Tanhshrink(Unary, function=F.tanhshrink):
    pass


class Softsign(Unary, function=F.softsign):
    pass


class Softmax(Unary, function=F.softmax):
    dim: int | None = None


class Softmin(Unary, function=F.softmin):
    dim: int | None = None


class LogSoftmax(Unary, function=F.log_softmax):
    dim: int | None = None


class Softmax2d(Unary, function=lambda x: F.softmax(x, -3)):
    pass


class PReLU(Module):
    def __init__(self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter([num_parameters], device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return shown(self, "num_parameters")


class _RandomInTraining(Unary):
    def forward(self, input: Tensor) -> Tensor:
        return self._apply_function(input, training=self.training)


class RReLU(_RandomInTraining, function=F.rrelu):
    lower: float = 1 / 8
    upper: float = 1 / 3
    inplace: bool = False


class _DropoutNd(_RandomInTraining):
    p: float = 0.5
    inplace: bool = False


class Dropout(_DropoutNd, function=F.dropout):
    pass


class Dropout1d(_DropoutNd, function=F.dropout1d):
    pass


class Dropout2d(_DropoutNd, function=F.dropout2d):
    pass


class Dropout3d(_DropoutNd, function=F.dropout3d):
    pass


class AlphaDropout(_DropoutNd, function=F.alpha_dropout):
    pass
