"""Loads a row as the one module that every engine is given."""

import logging
import warnings

import torch
import transformers

EXPORTERS = ("dynamo", "torchscript")


class TensorsOnly(torch.nn.Module):
    """Tensors in and a tuple of tensors out, which all the engines can express."""

    def __init__(self, model, names, options):
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.options).to_tuple()


def load(row):
    """The module and its arguments."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, row.auto_class).from_pretrained(row.checkpoint, dtype=torch.float32)
    inputs = row.inputs()
    return TensorsOnly(model, list(inputs), row.options).eval(), tuple(map(torch.from_numpy, inputs.values()))


def export(module, args, path, exporter="dynamo"):
    """Write an ONNX file with one of the two exporters behind `torch.onnx.export`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module, args, path, input_names=module.names, dynamo=exporter == "dynamo", verbose=False)


def weight_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
