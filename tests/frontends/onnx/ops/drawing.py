"""Random nodes. A family's module registers, for each op, a function that draws its inputs and attributes."""

import zlib
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from confluir import dtypes

DRAWERS = {}
PLAIN = {
    f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(d.numpy)).lower()})": d.numpy
    for d in dtypes.ALL
}


def draws(*op_types):
    def register(function):
        DRAWERS.update(dict.fromkeys(op_types, function))
        return function

    return register


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def ints(*values):
    return np.array(values, np.int64)


@dataclass
class Case:
    op_type: str
    opset: int
    inputs: list
    attributes: dict
    outputs: int = 1
    judge: str = "onnxruntime"  # or "reference" where the specification sides with that; the other one stands in
    widens: bool = True  # whether half precision is judged by the rounded result in f32
    tolerance: float = 1e-5
    constants: tuple = field(default=())  # inputs that have to be initializers

    def __str__(self):
        inputs = [x if x is None else x.tolist() if x.size <= 8 else "..." for x in self.inputs]
        types = [x if x is None else f"{x.dtype}{list(x.shape)}" for x in self.inputs]
        return f"{self.op_type}-{self.opset} {self.attributes} on {types} = {inputs}"


class Draw:
    def __init__(self, op_type, opset, seed):
        self.op_type, self.opset = op_type, opset
        self.schema = onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None
        self.version = self.schema and self.schema.since_version
        self.random = np.random.default_rng([seed, zlib.crc32(op_type.encode())])
        self.has_special_values = False

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def one_of(self, *options):
        return options[self.int(0, len(options) - 1)]

    def chance(self, probability=0.5):
        return bool(self.random.random() < probability)

    def maybe(self, value, probability=0.6):
        return value if self.chance(probability) else None

    def dtype(self, position=0, where=lambda dtype: True):
        """One that the schema allows for that input."""
        name = self.schema.inputs[position].type_str
        names = next((c.allowed_type_strs for c in self.schema.type_constraints if c.type_param_str == name), [name])
        allowed = [PLAIN[name] for name in sorted(names) if name in PLAIN and where(PLAIN[name])]
        return np.dtype(np.float32) if np.float32 in allowed and self.chance(0.35) else self.one_of(*allowed)

    def shape(self, least_rank=0, most_rank=4, empty=0.1):
        shape = [self.one_of(1, 2, 3, 4, 5) for _ in range(self.int(least_rank, most_rank))]
        if shape and self.chance(0.3):
            shape[-1] = self.int(6, 21)  # past a vector's length
        if shape and self.chance(empty):
            shape[self.int(0, len(shape) - 1)] = 0
        return shape

    def broadcastable(self, shape):
        return [1 if self.chance(0.3) else size for size in shape[self.one_of(0, self.int(0, len(shape))) :]]

    def axis(self, rank, negative_since=11):
        return self.int(-rank if self.opset >= negative_since else 0, rank - 1)

    def axes(self, rank, least=1, negative_since=11):
        chosen = self.random.permutation(rank)[: self.int(min(least, rank), rank)]
        return [int(axis) - rank * (self.opset >= negative_since and self.chance()) for axis in chosen]

    def array(self, shape, dtype=np.float32, special=0.0):
        """With the chance `special`, it has NaN, infinities, ties and zeros, or the extremes of its integers."""
        dtype, is_special = np.dtype(dtype), self.chance(special)
        self.has_special_values |= is_special
        if dtype == np.bool_:
            return np.array(self.random.random(shape) < 0.5)
        if is_float(dtype):
            values, odd = (
                np.array(self.random.standard_normal(shape) * 2),
                [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2.5, -0.5, 30, -30],
            )
        else:
            values, odd = (
                self.between(shape, -9 * (dtype.kind == "i"), 9, dtype),
                [np.iinfo(dtype).min, np.iinfo(dtype).max],
            )
        odd = self.random.choice(np.array(odd, dtype), shape)
        return np.where(self.random.random(shape) < 0.3 * is_special, odd, values.astype(dtype))

    def between(self, shape, low, high, dtype=np.int64):
        values = (
            self.random.uniform(low, high, shape) if is_float(dtype) else self.random.integers(low, high + 1, shape)
        )
        return np.array(values).astype(dtype)

    def tensor(self, *ranks, empty=0.1, special=0.0):
        return self.array(self.shape(*ranks, empty=empty), self.dtype(), special)

    def case(self, *inputs, outputs=1, judge=None, widens=True, tolerance=1e-5, constants=(), **attributes):
        """Leaves out what this version of the op does not have. ONNX Runtime is careless about NaN."""
        inputs, attributes = list(inputs), {name: value for name, value in attributes.items() if value is not None}
        if self.schema:
            inputs, outputs = inputs[: self.schema.max_input], min(outputs, self.schema.max_output)
            attributes = {name: value for name, value in attributes.items() if name in self.schema.attributes}
        while inputs and inputs[-1] is None:
            inputs.pop()
        judge = judge or ("reference" if self.has_special_values else "onnxruntime")
        return Case(self.op_type, self.opset, inputs, attributes, outputs, judge, widens, tolerance, constants)
