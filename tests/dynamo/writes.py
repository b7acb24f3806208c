"""The ways to change a weight that torch does not hear of."""

import ctypes

import numpy as np
import torch
from torch import nn


def _through_data(weight, folder):
    weight.data = torch.from_numpy(weight.detach().numpy().copy())
    return weight.data.view(-1)


def _through_numpy(weight, folder):
    return weight.detach().numpy().reshape(-1)


def _through_dlpack(weight, folder):
    return torch.from_dlpack(weight.detach()).view(-1)


def _through_a_pointer(weight, folder):
    return (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())


def _through_the_file(weight, folder):
    weight.detach().numpy().tofile(path := folder / "weight")
    weight.data = torch.from_file(str(path), shared=False, size=weight.numel()).view(weight.shape)
    return np.memmap(path, np.float32, "r+")


# Each prepares a weight, and returns something whose items are its elements.
ROUTES = [_through_data, _through_numpy, _through_dlpack, _through_a_pointer, _through_the_file]


def large_layer():
    """Its weight is hashed, but for a few elements at the end."""
    return nn.Linear(100, 401)
