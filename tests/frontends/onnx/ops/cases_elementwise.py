"""Arithmetic, activations, casts and reductions."""

import numpy as np
from onnx import helper, numpy_helper

from tests.frontends.onnx.ops.drawing import PLAIN, draws, ints, is_float


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def some_type(draw):
    return draw.one_of(*(dtype for dtype in PLAIN.values() if dtype.name != "bfloat16" or draw.opset >= 21))


@draws("Abs", "Neg", "Ceil", "Floor", "Round", "Sign", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Relu")
@draws("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Sigmoid")
@draws("Not", "BitwiseNot", "IsNaN", "IsInf", "Identity", "Size", "Softplus", "Softsign", "Mish", "HardSwish")
def unary(draw):
    return draw.case(draw.tensor(special=0.6), detect_negative=draw.int(0, 1), detect_positive=draw.int(0, 1))


@draws("Celu", "Elu", "Erf", "Gelu", "HardSigmoid", "LeakyRelu", "Selu", "Shrink", "Swish", "ThresholdedRelu")
def activation(draw):
    x = draw.array(draw.shape(), draw.dtype(where=is_float), special=0.4)
    numbers = {name: draw.maybe(draw.one_of(0.25, 0.75, 2.0)) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    return draw.case(x, approximate=draw.maybe(draw.one_of("none", "tanh")), **numbers)


def operands(draw, count, special=0.4):
    shape, dtype = draw.shape(), draw.dtype()
    can_broadcast = draw.opset >= 8 or draw.op_type not in ("Max", "Min", "Sum", "Mean")
    return [draw.array(draw.broadcastable(shape) if can_broadcast else shape, dtype, special) for _ in range(count)]


@draws("Add", "Sub", "Mul", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
@draws("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def binary(draw):
    return draw.case(*operands(draw, 2))


draws("Max", "Min", "Sum", "Mean")(lambda draw: draw.case(*operands(draw, draw.int(1, 4))))


@draws("Div", "Mod")
def division(draw):
    a, b = operands(draw, 2)
    if not is_float(a.dtype):  # these two are undefined
        b = np.where((b == 0) | (b == np.array(-1).astype(b.dtype)), np.array(3, b.dtype), b)
    fmod = 1 if is_float(a.dtype) and draw.version <= 13 else draw.int(0, 1)
    return draw.case(a, b, fmod=fmod)


@draws("Pow")
def power(draw):
    shape, dtype = draw.shape(), draw.dtype()
    other = draw.dtype(1, lambda other: other.itemsize != 2 or not is_float(other)) if draw.version >= 12 else dtype
    if is_float(dtype) and draw.chance():
        exponent = np.array(draw.one_of(0, 1, 2, 3, *(0.5, -1, -0.5, -2) * is_float(other)), other)
        return draw.case(draw.array(shape, dtype, 0.5), exponent)
    return draw.case(draw.array(shape, dtype), draw.between(draw.broadcastable(shape), 0, 3).astype(other))


@draws("BitShift")
def shift(draw):
    x = draw.tensor(special=0.5)
    amount = draw.between(draw.broadcastable(x.shape), 0, 8 * x.itemsize + 3, x.dtype)
    return draw.case(x, amount, direction=draw.one_of("LEFT", "RIGHT"), judge="reference")


@draws("PRelu")
def prelu(draw):
    x = draw.tensor(special=0.3)
    return draw.case(x, draw.array(draw.broadcastable(x.shape), x.dtype))


@draws("Where")
def where(draw):
    shape, dtype = draw.shape(), draw.dtype(1)
    return draw.case(*(draw.array(draw.broadcastable(shape), kind, 0.5) for kind in (np.bool_, dtype, dtype)))


@draws("Clip")
def clip(draw):
    x = draw.tensor(special=0.4)
    low, high = (draw.maybe(draw.array([], x.dtype)) for _ in range(2))
    return draw.case(x, low, high, min=draw.maybe(-0.5), max=draw.maybe(1.5))


@draws("Dropout")
def dropout(draw):
    training = draw.chance()
    ratio, flag = np.array(0 if training else 0.3, np.float32), np.array(training)
    outputs = draw.int(1, 2) if draw.version >= 12 else 1  # the mask of earlier versions is left open
    return draw.case(draw.tensor(), ratio, flag, ratio=0.3, seed=draw.maybe(3), outputs=outputs, constants=(1,))


@draws("Cast", "CastLike")
def cast(draw):
    source, target = draw.dtype(), some_type(draw)
    is_partial = is_float(source) and target.kind in "iu"  # what does not fit is undefined
    x = (
        draw.between(draw.shape(), -100 * (target.kind == "i"), 100, source)
        if is_partial
        else draw.array(draw.shape(), source, 0.6)
    )
    return draw.case(x, draw.array([2], target), to=code(target), widens=False, tolerance=0, judge="reference")


@draws("BitCast")
def bit_cast(draw):
    x = draw.array(draw.shape(), draw.dtype(where=lambda dtype: dtype != np.bool_), 0.5)
    target = draw.one_of(*(dtype for dtype in PLAIN.values() if dtype.itemsize == x.itemsize and dtype != np.bool_))
    return draw.case(x, to=code(target), widens=False, tolerance=0, judge="reference")


@draws("Constant")
def constant(draw):
    dense = numpy_helper.from_array(draw.array(draw.shape(), np.float32))
    forms = {"value": dense, "value_float": 1.5, "value_floats": [1.5, -2.0], "value_int": -3, "value_ints": [1, 2]}
    name = draw.one_of(*(name for name in forms if name in draw.schema.attributes))
    return draw.case(**{name: forms[name]}, judge="reference")


@draws("ConstantOfShape")
def constant_of_shape(draw):
    value = numpy_helper.from_array(draw.array([1], some_type(draw), 0.5))
    return draw.case(ints(*draw.shape()), value=draw.maybe(value, 0.9))


@draws("EyeLike")
def eye_like(draw):
    dtype = draw.maybe(code(draw.one_of(np.float64, np.int32, np.int64)))
    return draw.case(draw.tensor(2, 2), k=draw.maybe(draw.int(-4, 4)), dtype=dtype, judge="reference")


@draws("Range")
def range_(draw):
    dtype = draw.dtype()
    steps = (1, 2, -1, -3, 0.5, -0.75) if is_float(dtype) else (1, 2, -1, -3)
    bounds = draw.int(-9, 9), draw.int(-9, 9), draw.one_of(*steps)
    return draw.case(*(np.array(bound, dtype) for bound in bounds), stash_type=draw.maybe(1))


draws("Shape")(
    lambda draw: draw.case(draw.tensor(), start=draw.maybe(draw.int(-5, 5)), end=draw.maybe(draw.int(-5, 5)))
)


@draws("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
@draws("ReduceLogSum", "ReduceLogSumExp")
def reduction(draw):
    dtype = draw.dtype(where=lambda dtype: is_float(dtype) or "Log" not in draw.op_type)
    # The reference widens a sum of the squares of one integer.
    dtype = np.dtype(np.int64) if draw.op_type == "ReduceSumSquare" and not is_float(dtype) else dtype
    can_be_empty = draw.op_type != "ReduceMean"
    x = draw.array(
        draw.shape(0, 2 if draw.op_type == "ReduceProd" else 4, 0.15 * can_be_empty), dtype, 0.3 * is_float(dtype)
    )
    x = np.clip(x, -2, 2).astype(dtype) if draw.op_type == "ReduceProd" and dtype.kind == "i" else x
    axes = draw.maybe(draw.axes(x.ndim, 0), 0.8)
    options = {"keepdims": draw.maybe(draw.int(0, 1)), "noop_with_empty_axes": draw.maybe(draw.int(0, 1))}
    judge = "reference" if x.size == 0 or not is_float(dtype) else None
    return draw.case(
        x, None if axes is None else ints(*axes), axes=axes or None, judge=judge, tolerance=1e-4, **options
    )


@draws("ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "LogCumSumExp")
def along_an_axis(draw):
    is_position = draw.op_type.startswith(("Arg", "Hard"))
    x = draw.tensor(2, 4, empty=0 if is_position else 0.1, special=0.3 * (draw.version >= 13))
    x = x.astype(np.float32) if draw.op_type == "Hardmax" and draw.version < 13 else x  # the reference lacks these
    options = {"keepdims": draw.maybe(draw.int(0, 1)), "select_last_index": draw.maybe(draw.int(0, 1))}
    judge = "onnxruntime" if draw.op_type == "LogSoftmax" else None  # by its definition, inf makes a whole row NaN
    tolerance = 4e-3 if x.dtype == np.float16 else 1e-5  # Softmax rounds each of its four steps
    return draw.case(x, axis=draw.maybe(draw.axis(x.ndim), 0.8), tolerance=tolerance, judge=judge, **options)


@draws("CumSum", "CumProd")
def running(draw):
    x = draw.tensor(1, 3, special=0.3)
    axis = np.array(draw.axis(x.ndim), draw.dtype(1))
    return draw.case(x, axis, exclusive=draw.maybe(draw.int(0, 1)), reverse=draw.maybe(draw.int(0, 1)))
