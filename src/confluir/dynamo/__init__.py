"""The backend behind `torch.compile(model, backend="confluir")`, which torch finds by its entry point."""

from confluir.dynamo.autograd import backend

__all__ = ["backend"]
