"""What PyTorch spells differently from the dialect, or builds from several ops.

A public function whose first parameter is `input` is also a method of `Tensor`; with `self` it is only that.
"""
