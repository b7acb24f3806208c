"""The ops that ONNX Runtime runs in early opsets, where ONNX has dropped them or does not have them yet."""

from tests.frontends.onnx.ops.drawing import draws, ints


def image(draw):
    return draw.array([*draw.ints(2, 1, 3), *draw.ints(2, 4, 9)])


@draws("Affine", "ParametricSoftplus", "ScaledTanh")
def activation(draw):
    alpha, beta = (draw.maybe(n, 0.5 if draw.op_type == "Affine" else 1) for n in (0.75, -2.0))
    return draw.case(draw.array(draw.shape()), alpha=alpha, beta=beta)


draws("early ThresholdedRelu")(lambda draw: draw.case(draw.array(draw.shape()), alpha=draw.maybe(0.25)))
draws("Scale")(lambda draw: draw.case(draw.array(draw.shape()), scale=draw.maybe(0.3)))
draws("MemcpyFromHost", "MemcpyToHost")(lambda draw: draw.case(image(draw)))


@draws("ImageScaler")
def scale_image(draw):
    x = image(draw)
    return draw.case(x, scale=draw.maybe(0.3), bias=draw.array(x.shape[1:2]).tolist())


@draws("Crop")
def crop(draw):
    return draw.case(image(draw), border=draw.ints(4, 0, 2), scale=draw.maybe(draw.ints(2, 1, 2)))


@draws("DynamicSlice")
def dynamic_slice(draw):
    starts, ends = (ints(*draw.ints(2, -6, 6)) for _ in range(2))
    return draw.case(image(draw), starts, ends, draw.maybe(ints(3, 1)))


@draws("early LayerNormalization")
def layer_norm(draw):
    x, axis = image(draw), draw.maybe(draw.int(1, 3))
    scale, bias = (draw.array(x.shape[axis or -1 :]) for _ in range(2))
    return draw.case(x, scale, draw.maybe(bias), axis=axis, epsilon=draw.maybe(0.1), outputs=draw.int(1, 3))


@draws("early MeanVarianceNormalization")
def mean_variance_norm(draw):
    flags = {name: draw.maybe(draw.int(0, 1)) for name in ("across_channels", "normalize_variance")}
    return draw.case(image(draw), **flags)
