"""What `torch.jit` no longer lists from torch 2.16 on."""

from torch.jit._async import fork, wait
from torch.jit._freeze import freeze, optimize_for_inference
from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["fork", "freeze", "optimize_for_inference", "script", "trace", "wait"]
