"""ONNX Runtime's kinds of attention, with every form of mask, cache and position."""

import numpy as np

from tests.frontends.onnx.ops.cases_microsoft import contrib, small


def masks(draw, batch, queries, keys):
    """Each shows the first key. Where all are hidden, the filler's rounding decides the result."""
    flags = [draw.between([batch, *rows, keys], 0, 1, np.int32) | (np.arange(keys) == 0) for rows in ([], [queries])]
    ends = draw.between([batch], 1, keys, np.int32)
    return None, *flags, ends, np.int32([*ends, *draw.ints(2 * batch + 2, 0, keys)])


def settings(draw, heads):
    return {"num_heads": heads, "unidirectional": draw.int(0, 1), "scale": draw.maybe(0.3), "tolerance": 1e-4}


@contrib("Attention")
def projected_attention(draw):
    (batch, heads, length, width), past = draw.ints(4, 2, 5), draw.one_of(0, 3)
    keys, options = past + length, settings(draw, heads)
    one_flag = draw.between([draw.one_of(1, batch), 1], 0, 1, np.int32)
    spans = np.int32([*draw.ints(batch, 2, keys), *draw.ints(batch, 0, 1 - options["unidirectional"])])
    mask = draw.one_of(*masks(draw, batch, length, keys), one_flag, spans)
    extra = draw.maybe(small(draw, 1, heads, length, keys), 0.5 * (not past))
    cache, bias = small(draw, 2, batch, heads, past, width), small(draw, 3 * heads * width)
    x, weight = small(draw, batch, length, 7), small(draw, 7, len(bias))
    return draw.case(x, weight, bias, mask, cache if past else None, extra, outputs=1 + bool(past), **options)


@contrib("QAttention")
def quantized_attention(draw):
    (batch, heads, length, width), past = draw.ints(4, 2, 5), draw.one_of(0, 3)
    bias, cache = small(draw, 3 * heads * width), small(draw, 2, batch, heads, past, width)
    granule, mask = draw.one_of([], bias.shape), draw.one_of(*masks(draw, batch, length, past + length))
    x, x_zero = (draw.between(shape, 0, 255, np.uint8) for shape in ([batch, length, 7], []))
    weight, weight_zero = (draw.between(shape, -60, 60, np.int8) for shape in ([7, len(bias)], granule))
    steps = [draw.between(shape, 0.005, 0.01, np.float32) for shape in ([], granule)]
    inputs = x, weight, bias, *steps, mask, x_zero, weight_zero, cache if past else None
    return draw.case(*inputs, outputs=1 + bool(past), **settings(draw, heads))


@contrib("MultiHeadAttention")
def multi_head_attention(draw):
    (batch, heads, width), queries, past = draw.ints(3, 2, 5), draw.int(1, 5), draw.one_of(0, 3)
    fresh = draw.one_of(queries, draw.int(1, 6))
    operands = [small(draw, batch, length, heads * width) for length in (queries, fresh, fresh)]
    bias, mask = draw.maybe(small(draw, 3 * heads * width)), draw.one_of(*masks(draw, batch, queries, past + fresh))
    extra, cache = draw.maybe(small(draw, 1, heads, queries, past + fresh)), small(draw, 2, batch, heads, past, width)
    return draw.case(*operands, bias, mask, extra, *cache[:past], outputs=3 if past else 1, **settings(draw, heads))


@contrib("GroupQueryAttention")
def grouped_attention(draw):
    shared, group, (past, spare) = draw.int(1, 2), draw.int(1, 3), draw.one_of((0, 0), (0, 6), (3, 0), (3, 6))
    batch, length = draw.one_of((1, 4), (2, 1)) if past else (2, 4)
    operands = [small(draw, batch, length, 16 * shared * n) for n in (group, 1, 1)]
    operands = operands if draw.chance() else [np.concatenate(operands, 2), None, None]
    lasts = np.int32([past + length - 1 - n * draw.int(0, 2) for n in range(batch)])
    is_filled = np.arange(past + spare) <= lasts[:, None] - length
    cache = small(draw, 2, batch, shared, past + spare, 16) * is_filled[:, None, :, None]
    rotates, causal = draw.chance(0.7), draw.maybe(draw.int(0, 1), 0.3)
    tables = small(draw, 2, 12, 8) if rotates else [None, None]
    positions = draw.maybe(draw.between([batch, length + draw.one_of(0, 0, 2)], 0, 7), 0.6 * rotates)
    bias = draw.maybe(small(draw, draw.one_of(1, batch), draw.one_of(1, shared * group), length, past + length), 0.3)
    sinks = draw.maybe(small(draw, shared * group), 0.3)
    options = {"do_rotary": int(rotates), "rotary_interleaved": draw.int(0, 1), "softcap": draw.maybe(2.0)}
    options |= {"num_heads": shared * group, "kv_num_heads": shared, "smooth_softmax": draw.maybe(1, 0.2)}
    # ONNX Runtime's own kernels disagree about the window of a query that is padding.
    window = draw.maybe(2, 0.7 * (causal != 0 and min(lasts) >= length - 1))
    options |= {"causal": causal, "local_window_size": window, "outputs": 3}
    total = np.array(past + length, np.int32)
    return draw.case(*operands, *cache, lasts, total, *tables, positions, bias, sinks, **options)


@contrib("RotaryEmbedding")
def rotation(draw):
    batch, heads, length = draw.ints(3, 2, 4)
    x = small(draw, *draw.one_of([batch, length, heads * 8], [batch, heads, length, 8]))
    positions, turned = draw.one_of(np.array([2]), draw.between([batch, length], 0, 6)), draw.maybe(4)
    options = {"interleaved": draw.int(0, 1), "rotary_embedding_dim": turned, "num_heads": turned and heads}
    return draw.case(x, positions, *small(draw, 2, 7, draw.one_of(turned or 8, 8) // 2), **options)
