"""Loads a row as the one module that every engine is given."""

import logging
import warnings

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

EXPORTERS = ("dynamo", "torchscript")


class TensorsOnly(torch.nn.Module):
    """Tensors in and a tuple of tensors out, which all the engines can express."""

    def __init__(self, model, names, options):
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.options).to_tuple()


class TinyMlp(torch.nn.Module):
    names = ("x",)

    def __init__(self):
        super().__init__()
        self.hidden, self.scores = torch.nn.Linear(32, 64), torch.nn.Linear(64, 10)

    def forward(self, *tensors):
        return (self.scores(self.hidden(*tensors).relu()),)


def load(row):
    """The module and its arguments."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    inputs = row.inputs()
    args = tuple(map(torch.from_numpy, inputs.values()))
    if not row.checkpoint:
        return TinyMlp().eval(), args
    loader = getattr(transformers, row.auto_class)
    model = (
        loader.from_pretrained(row.checkpoint, dtype=torch.float32) if row.is_pretrained else _seeded(loader, row, args)
    )
    return TensorsOnly(model.get_submodule(row.part), list(inputs), row.options).eval(), args


def _seeded(loader, row, args):
    """Batch norm takes its statistics from one batch, or the signal would fade to subnormal numbers."""
    model = loader.from_config(transformers.AutoConfig.for_model(row.checkpoint, num_labels=1000)).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(*(torch.randn(4, *x.shape[1:]) for x in args))
    return model


def dynamic_shapes(names, args):
    return {"tensors": (dict(enumerate(names)),) * len(args)} if names else None


def export(module, args, path, exporter="dynamo", dynamic_shapes=None):
    """Write an ONNX file with one of the two exporters behind `torch.onnx.export`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options = {"input_names": list(module.names), "dynamo": exporter == "dynamo", "dynamic_shapes": dynamic_shapes}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module, args, path, verbose=False, **options)


def weight_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def work(module, args):
    """The floating-point operations of a call's contractions, and the bytes of the weights that it reads in full."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        module(*args)
    layers = [layer for layer in module.modules() if not isinstance(layer, torch.nn.Embedding)]
    weights = {id(weight): weight.nbytes for layer in layers for weight in layer.parameters(recurse=False)}
    return counter.get_total_flops(), sum(weights.values())
