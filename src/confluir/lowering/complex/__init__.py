"""Complex tensors, which are split into real and imaginary parts before anything else is lowered."""
