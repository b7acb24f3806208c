"""Functions that several frontends build from their own tensors, which need only PyTorch's methods.

They are no rules: a result may be a view of an operand, and PyTorch's tracer has to see the steps.
"""
