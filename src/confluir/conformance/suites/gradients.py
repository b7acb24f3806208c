"""The backward pass of each differentiable OpInfo entry, as autograd records it, compared with eager's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db

from confluir.conformance.cases import Case, NotApplicableError, Sampling
from confluir.conformance.suites import opinfo

_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Gradient(opinfo.Sample):
    """The gradient, for each floating-point tensor, of a weighted sum of the results."""

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        with torch.enable_grad():
            # Only the first tensor is sure to be differentiable: others may be statistics or class weights.
            for count in (len(tensors), 1):
                leaves = [x.detach().requires_grad_(n < count and x.is_floating_point()) for n, x in enumerate(tensors)]
                try:
                    results = super().__call__(leaves)
                    break
                except RuntimeError:
                    if count == 1:
                        raise
            outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
            outputs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]
            inputs = [leaf for leaf in leaves if leaf.requires_grad]
            gradients = torch.autograd.grad(outputs, inputs, list(map(_weights, outputs)), allow_unused=True)
        return [gradient.to_dense() for gradient in gradients if gradient is not None]

    def traceable(self) -> Any:
        try:
            traced = make_fx(lambda tensors: self(tensors))(self.arguments())
        except Exception as error:
            raise NotApplicableError(f"torch cannot trace the backward pass: {error}") from error
        # Autograd picks other formulas under a trace, such as one for `prod` that does not divide.
        pairs = zip(traced(self.arguments()), self(self.arguments()), strict=True)
        if not all(torch.equal(recorded.isnan(), eager.isnan()) for recorded, eager in pairs):
            raise NotApplicableError("torch's trace of the backward pass has NaN in other places than eager")
        return traced


def _weights(like: torch.Tensor) -> torch.Tensor:
    """Unequal, so that a gradient which goes to the wrong element shows, and exact in every dtype."""
    return (torch.arange(like.numel()) * 7 % 16 - 7.5).div(8).reshape(like.shape).to(like.dtype)


def cases(sampling: Sampling) -> list[Case]:
    capture = partial(opinfo.capture, replace(sampling, dynamic=False))  # the trace of autograd fixes every size
    return [
        Case(
            "gradients",
            opinfo.name_of(entry),
            dtype,
            capture,
            partial(opinfo.samples, entry, dtype, sampling, Gradient),
        )
        for entry in op_db
        for dtype in sampling.dtypes
        if dtype in _FLOATS and getattr(torch, dtype) in entry.supported_backward_dtypes("cpu")
    ]
