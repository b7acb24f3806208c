"""The TorchScript frontend."""

from confluir.frontends.torchscript.capture import capture_script, load_script, stand_in

__all__ = ["capture_script", "load_script", "stand_in"]
