"""Products, normalizations, recurrent layers, attention and transforms."""

import numpy as np

from tests.frontends.onnx.ops.drawing import draws, is_float


@draws("MatMul")
def matmul(draw):
    batch, (rows, depth, columns), dtype = draw.shape(0, 2, 0), draw.shape(3, 3), draw.dtype()
    left = draw.one_of([depth], *[[*draw.broadcastable(batch), rows, depth]] * 3)
    right = draw.one_of([depth], *[[*draw.broadcastable(batch), depth, columns]] * 3)
    return draw.case(draw.array(left, dtype), draw.array(right, dtype), judge="reference")


@draws("Gemm")
def gemm(draw):
    (rows, depth, columns), dtype, (flips_a, flips_b) = draw.shape(3, 3), draw.dtype(), draw.ints(2, 0, 1)
    batch = draw.shape(0, 2, 0) if draw.version >= 29 else []
    a = draw.array([*batch, *[rows, depth][:: 1 - 2 * flips_a]], dtype)
    b, c = (
        draw.array([depth, columns][:: 1 - 2 * flips_b], dtype),
        draw.array(draw.broadcastable([rows, columns]), dtype),
    )
    factors = {name: draw.maybe(draw.one_of(0.0, 1.0, 2.0, *[-0.5] * is_float(dtype))) for name in ("alpha", "beta")}
    return draw.case(a, b, draw.maybe(c) if draw.version >= 11 else c, transA=flips_a, transB=flips_b, **factors)


@draws("Einsum")
def einsum(draw):
    sizes, batch, dtype = dict(zip("abcD", draw.shape(4, 4, 0.05), strict=True)), draw.shape(0, 2, 0), draw.dtype()
    terms = ["".join(draw.one_of(*sizes) for _ in range(draw.int(0, 3))) for _ in range(draw.int(1, 3))]
    dots = "..." * draw.chance(0.3)
    shapes = [[*(draw.one_of(n, n, 1) for n in batch * bool(dots)), *map(sizes.get, term)] for term in terms]
    output = "".join(label for label in draw.random.permutation(sorted(set("".join(terms)))) if draw.chance(0.6))
    equation = ", ".join(dots + term for term in terms) + (f" -> {output}{dots}" if draw.chance(0.7) else "")
    return draw.case(
        *(draw.array(shape, dtype) for shape in shapes), equation=equation or "->", judge="reference", tolerance=1e-4
    )


@draws("Det")
def determinant(draw):
    x = draw.array([*draw.shape(0, 2, 0), *[draw.int(1, 6)] * 2], draw.dtype())
    return draw.case(x * (draw.array(x.shape, np.bool_) | draw.chance()), tolerance=1e-4)


def epsilon(draw):
    return draw.maybe(draw.one_of(1e-3, 0.5))


@draws("BatchNormalization")
def batch_norm(draw):
    training, spatial = draw.version >= 14 and draw.chance(0.4), int(draw.version > 7 or draw.chance())
    x = draw.tensor(2, 5, empty=0)
    scale, bias, mean, deviation = (draw.array(x.shape[1 : 2 if spatial else None], x.dtype) for _ in range(4))
    options = {
        "epsilon": epsilon(draw),
        "momentum": draw.maybe(0.7),
        "spatial": spatial,
        "training_mode": int(training),
    }
    return draw.case(x, scale, bias, mean, abs(deviation), outputs=1 + 2 * training, tolerance=2e-4, **options)


@draws("LayerNormalization", "RMSNormalization")
def layer_norm(draw):
    x = draw.tensor(1, 4, empty=0)
    axis = draw.axis(x.ndim)
    shape = draw.one_of(x.shape[axis:], draw.broadcastable(x.shape))
    scale, bias = draw.array(shape, x.dtype), draw.maybe(draw.array(shape, x.dtype))
    outputs = draw.int(1, 3) if x.dtype == np.float32 else 1
    return draw.case(
        x, scale, bias, axis=axis, epsilon=epsilon(draw), stash_type=draw.maybe(1), outputs=outputs, tolerance=2e-4
    )


@draws("InstanceNormalization", "GroupNormalization")
def group_norm(draw):
    groups, dtype = draw.int(1, 3), draw.dtype()
    x = draw.array([draw.int(1, 3), groups * draw.int(1, 3), *draw.ints(draw.int(1, 3), 2, 5)], dtype)
    scale, bias = (draw.array([groups if draw.version == 18 else x.shape[1]], dtype) for _ in range(2))
    return draw.case(x, scale, bias, num_groups=groups, epsilon=epsilon(draw), stash_type=draw.maybe(1), tolerance=2e-4)


@draws("MeanVarianceNormalization")
def mean_variance_norm(draw):
    x = draw.array(draw.ints(4, 3, 5), draw.dtype(where=lambda dtype: dtype != np.float64))
    judge = "reference" if draw.version >= 29 else "onnxruntime"
    return draw.case(x, axes=draw.maybe(draw.axes(4, 2)), epsilon=epsilon(draw), judge=judge, tolerance=1e-4)


@draws("LpNormalization")
def lp_norm(draw):
    x = draw.tensor(1, 3, empty=0)
    return draw.case(
        x * draw.array(x.shape, np.bool_), axis=draw.maybe(draw.axis(x.ndim, 1)), p=draw.maybe(draw.int(1, 2))
    )


@draws("LRN")
def local_response_norm(draw):
    numbers = {name: draw.maybe(draw.one_of(0.5, 1.5)) for name in ("alpha", "beta", "bias")}
    return draw.case(draw.tensor(4, 4, empty=0), size=draw.one_of(1, 3, 5), **numbers)


_PARAMETERS = {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2, "LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1}


@draws("RNN", "GRU", "LSTM")
def recurrent(draw):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[draw.op_type]
    direction, dtype = (
        draw.one_of("forward", "reverse", "bidirectional"),
        draw.dtype(where=lambda dtype: dtype != np.float64),
    )
    ways, (steps, batch, features, width) = 1 + (direction == "bidirectional"), draw.ints(4, 1, 5)
    layout = int(draw.version >= 14 and draw.chance(0.2))

    def small(*shape):
        return draw.between(shape, -0.7, 0.7, dtype)

    x, weights = (
        small(*[steps, batch][:: 1 - 2 * layout], features),
        [small(ways, gates * width, n) for n in (features, width)],
    )
    bias, states = (
        draw.maybe(small(ways, 2 * gates * width)),
        [draw.maybe(small(*[ways, batch][:: 1 - 2 * layout], width)) for _ in range(2)],
    )
    options = {"direction": direction, "hidden_size": width, "layout": layout, "linear_before_reset": draw.int(0, 1)}
    lengths = None
    if not layout:  # which only the reference has, and that has none of these
        lengths = draw.maybe(draw.between([batch], 0, steps, np.int32))
        options |= {"clip": draw.maybe(0.6, 0.3), "input_forget": draw.int(0, 1)}
    if not layout and draw.chance():
        takes_both = draw.op_type == "RNN"  # ONNX Runtime gives each function of an RNN one of each
        names = [
            draw.one_of("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", *_PARAMETERS)
            for _ in range(ways * functions)
        ]
        names = [draw.one_of("Affine", "ScaledTanh", "HardSigmoid") for _ in names] if takes_both else names
        alphas, betas = (
            [draw.one_of(0.3, 0.8) for name in names if _PARAMETERS.get(name, 0) > n] or None for n in (0, 1)
        )
        options |= {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
    peepholes = draw.maybe(small(ways, 3 * width))
    return draw.case(x, *weights, bias, lengths, *states, peepholes, outputs=draw.int(1, 3), tolerance=1e-4, **options)


@draws("Attention")
def attention(draw):
    (batch, shared, group), (queries, keys, width, depth) = draw.ints(3, 1, 3), draw.ints(4, 1, 9)
    dtype, past, is_flat = draw.one_of(np.float32, np.float32, np.float64), draw.one_of(0, 0, 3), draw.chance()
    shapes = [(shared * group, queries, width), (shared, keys, width), (shared, keys, depth)]
    operands = [draw.array([batch, n, h * w] if is_flat else [batch, h, n, w], dtype) for h, n, w in shapes]
    covered = keys + past - (draw.version >= 24 and keys > 1 and draw.chance(0.3))
    mask = draw.array([*draw.broadcastable([batch, shared * group]), queries, covered], draw.one_of(np.bool_, dtype))
    cache = [draw.array([batch, shared, past, w], dtype) if past else None for w in (width, depth)]
    lengths = None if past else draw.maybe(draw.between([batch], 1, covered), 0.3)
    options = {"q_num_heads": shared * group, "kv_num_heads": shared} if is_flat else {}
    options |= {name: draw.maybe(draw.int(0, 3), 0.3) for name in ("left_window_size", "qk_matmul_output_mode")}
    options |= {"is_causal": 1} if draw.chance() else {"right_window_size": draw.maybe(draw.int(0, 2))}
    options |= {
        "scale": draw.maybe(0.3),
        "softcap": draw.maybe(2.0, 0.3),
        "softmax_precision": draw.maybe(draw.one_of(1, 11), 0.3),
    }
    outputs = draw.one_of(3, 4) if past else 1
    if outputs == 4 and not options["qk_matmul_output_mode"]:  # the reference caps even the raw scores
        del options["softcap"]
    return draw.case(
        *operands, draw.maybe(mask), *cache, lengths, outputs=outputs, judge="reference", tolerance=1e-4, **options
    )


@draws("RotaryEmbedding")
def rotary_embedding(draw):
    (batch, heads, length, half), dtype, is_flat = draw.ints(4, 1, 5), draw.dtype(), draw.chance()
    x = draw.array([batch, length, heads * 2 * half] if is_flat else [batch, heads, length, 2 * half], dtype)
    turned, positions = draw.maybe(2 * draw.int(1, half)), draw.maybe(draw.between([batch, length], 0, 6))
    shape = [*([batch, length] if positions is None else [7]), (turned or 2 * half) // 2]
    options = {"interleaved": draw.int(0, 1), "num_heads": heads, "rotary_embedding_dim": turned}
    return draw.case(x, draw.array(shape, dtype), draw.array(shape, dtype), positions, judge="reference", **options)


@draws("DFT")
def fourier_transform(draw):
    shape, (inverse, onesided) = draw.ints(draw.int(2, 3), 2, 6), draw.ints(2, 0, 1)
    axis, parts = draw.one_of(1, -2), 1 + inverse if onesided else draw.int(1, 2)
    length = draw.maybe(np.array(draw.one_of(3, 8, 12, 150), draw.dtype(1)))
    x = draw.array([*shape, parts], draw.dtype())
    return draw.case(
        x, length, np.array(axis), axis=axis, inverse=inverse, onesided=onesided, judge="reference", tolerance=1e-4
    )


@draws("STFT")
def short_time_transform(draw):
    onesided, length, dtype = draw.int(0, 1), draw.int(2, 12), draw.dtype()
    signal = draw.array([draw.int(1, 2), length + draw.int(0, 20), 1 if onesided else draw.int(1, 2)], dtype)
    window = draw.maybe(draw.array([length], dtype))
    given = np.array(length) if window is None or draw.chance() else None
    return draw.case(
        signal, np.array(draw.int(1, 5)), window, given, onesided=onesided, judge="reference", tolerance=1e-4
    )


@draws("MelWeightMatrix")
def mel_weights(draw):
    sizes = [np.array(n) for n in (draw.int(1, 20), draw.one_of(16, 51, 400), 16000)]
    edges = [np.array(hertz, np.float32) for hertz in (draw.one_of(0, 125), draw.one_of(3800, 8000))]
    return draw.case(*sizes, *edges, output_datatype=draw.maybe(draw.one_of(1, 11)))
