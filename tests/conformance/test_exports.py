"""Faults in exported IR that only another compiler would meet."""

import pytest
import torch

import confluir


@pytest.mark.parametrize("output_type", ["linalg-on-tensors", "tosa", "stablehlo"])
def test_a_function_without_ops_loses_its_torch_types(output_type):
    assert "!torch" not in confluir.capture(lambda x: x, (torch.ones(3),)).mlir(output_type)
