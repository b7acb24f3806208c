"""The parts of `torch.nn.utils` that a model needs to load and to run."""

from confluir.pi.nn.utils import rnn
from confluir.pi.nn.utils.weight_norm import remove_weight_norm, weight_norm

__all__ = ["remove_weight_norm", "rnn", "weight_norm"]
