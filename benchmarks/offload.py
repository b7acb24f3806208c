"""Time oneDNN offload beside eager, and beside direct calls of its graphs. Exits with 1 if a goal is missed."""

import ctypes
import sys
from ctypes import byref, c_size_t, c_void_p
from functools import partial

import torch
from torch import nn

import confluir
from benchmarks import models
from benchmarks.engines import THREADS
from benchmarks.goals import Goal
from benchmarks.isolation import keep_to_cores
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import checked_error
from benchmarks.rows import ROWS
from benchmarks.timing import median_seconds
from confluir.offload import Region
from confluir.offload.providers import onednn_api
from confluir.offload.providers.onednn import graph_of

MOST_OVERHEAD = 1.1
CONSTANT = 2
# The batch and the three widths. The goal is for the first; the others show how a call's fixed cost weighs.
MLPS = [(128, 784, 1024, 10), (128, 768, 3072, 768), (1, 64, 64, 10)]


def direct_calls(executable, layers, x):
    """The program's graphs, on the library's own cache of weights. A call only binds its input and a new result."""
    library = onednn_api.OneDNNLibrary(None)
    library.call("graph_set_constant_tensor_cache", 1)
    stream, calls, keep = library.create("stream", library.engine, onednn_api.IN_ORDER), [], []
    for entry, layer in zip(executable.report.offloaded, layers, strict=True):
        nodes = graph_of(Region.from_json(entry.description))
        nodes[0].inputs[1].property = CONSTANT
        partition, ports = library.compile(nodes)
        y = torch.empty(len(x), layer.out_features)
        operands = [(nodes[0].inputs[port], (x, layer.weight, layer.bias)[port]) for port in ports]
        *inputs, output = (
            library.create("graph_tensor", byref(logical), library.engine, c_void_p(tensor.data_ptr()))
            for logical, tensor in [*operands, (nodes[-1].output, y)]
        )
        calls.append((partition, stream, c_size_t(3), (c_void_p * 3)(*inputs), c_size_t(1), ctypes.pointer(output)))
        keep.append((inputs, x))
        x = y

    first, last, shape = keep[0][0][0], output, x.shape

    def run(x, keep=keep):
        y = torch.empty(shape)
        library.c.dnnl_graph_tensor_set_data_handle(first, c_void_p(x.data_ptr()))
        library.c.dnnl_graph_tensor_set_data_handle(last, c_void_p(y.data_ptr()))
        for arguments in calls:
            library.c.dnnl_graph_compiled_partition_execute(*arguments)
        library.c.dnnl_stream_wait(stream)
        return y

    return run


def time_model(name):
    model, args = models.load(ROWS[name])
    executable = confluir.compile(model, args, offload="onednn", threads=THREADS)
    checked_error(executable(*args), model(*args))
    return (
        ROWS[name].title,
        executable,
        "eager",
        *median_seconds([partial(call, *args) for call in (executable, model)]),
    )


def time_mlp(batch, *widths):
    layers, x = [nn.Linear(*widths[:2]), nn.Linear(*widths[1:])], torch.randn(batch, widths[0])
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1])
    executable = confluir.compile(model, (x,), offload="onednn", threads=THREADS)
    direct = direct_calls(executable, layers, x)
    for engine in (executable, direct):
        checked_error([engine(x)], [model(x)])
    title = f"MLP {'-'.join(map(str, widths))}, batch {batch}"
    return title, executable, "direct calls", *median_seconds([partial(call, x) for call in (executable, direct)])


def main():
    keep_to_cores(THREADS)
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    resnet, _, mlp, *_ = results = [
        *map(time_model, ["resnet-50", "minilm-128"]),
        *(time_mlp(*sizes) for sizes in MLPS),
    ]
    rows = [
        [
            title,
            str(len(exe.report.offloaded)),
            f"{ours * 1e3:.3f}",
            peer,
            f"{theirs * 1e3:.3f}",
            f"{theirs / ours:.2f}x",
        ]
        for title, exe, peer, ours, theirs in results
    ]
    print_table("Offload to oneDNN, f32", ["Model", "Regions", "Offloaded, ms", "Peer", "Peer, ms", "Speed"], rows)
    speed, cost = resnet[-1] / resnet[-2], mlp[-2] / mlp[-1]
    goals = [
        Goal("ResNet-50 is no slower than eager", f"{speed:.2f}x", speed >= 1),
        Goal(f"{mlp[0]} takes at most {MOST_OVERHEAD}x the direct calls' time", f"{cost:.2f}x", cost <= MOST_OVERHEAD),
    ]
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
