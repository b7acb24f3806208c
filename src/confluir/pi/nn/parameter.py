"""The tensors that a module registers when they are assigned to it."""

from confluir.pi.core.arguments import require_tensor
from confluir.pi.core.tensor import Tensor


class Parameter(Tensor):
    """Shares memory with `data`. `requires_grad` is kept, and has no effect."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        source = Tensor() if data is None else require_tensor(data, "Parameter")
        self._storage, self._view, self.requires_grad = source._storage, source._view, requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """Shares memory with `data`."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        source = Tensor() if data is None else require_tensor(data, "Buffer")
        self._storage, self._view, self.persistent = source._storage, source._view, persistent
