"""The TorchScript frontend."""

from confluir.frontends.torchscript.capture import capture_script, load_script, signature_of

__all__ = ["capture_script", "load_script", "signature_of"]
