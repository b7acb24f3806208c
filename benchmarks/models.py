"""Loads a row as the one module that every engine is given."""

import torch
import transformers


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


def weight_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
