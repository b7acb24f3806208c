"""Views, gathers, scatters and selections."""

import math

import numpy as np

from tests.frontends.onnx.ops.drawing import draws, ints, is_float


def listed(values, dtype=np.int64):
    return None if values is None else np.array(values, dtype)


@draws("Reshape")
def reshape(draw):
    x, allowzero = draw.tensor(), draw.int(0, 1) * (draw.version >= 14)
    cut = draw.int(0, x.ndim)
    shape = [*x.shape[:cut], *draw.one_of([math.prod(x.shape[cut:])], [1, *x.shape[cut:][::-1]])]
    if x.size == 0 and not allowzero:
        shape = [*x.shape, 1]
    if not allowzero:
        shape[:cut] = [0 if draw.chance() else size for size in shape[:cut]]
    if x.size and draw.chance():
        shape[draw.int(0, len(shape) - 1)] = -1
    return draw.case(x, ints(*shape), allowzero=allowzero)


@draws("Flatten")
def flatten(draw):
    x = draw.tensor(1, 4)
    return draw.case(x, axis=draw.maybe(draw.one_of(x.ndim, draw.axis(x.ndim), draw.axis(x.ndim)), 0.8))


@draws("Squeeze", "Unsqueeze")
def squeeze(draw):
    shape = draw.shape(1, 5)
    axes = draw.axes(len(shape))
    ones = {axis % len(shape) for axis in axes}
    if draw.op_type == "Squeeze":
        shape, axes = [1 if dim in ones else size for dim, size in enumerate(shape)], draw.maybe(axes, 0.7)
    else:
        shape = [size for dim, size in enumerate(shape) if dim not in ones]
    return draw.case(draw.array(shape, draw.dtype()), listed(axes), axes=axes)


@draws("Transpose")
def transpose(draw):
    x = draw.tensor(1, 5)
    return draw.case(x, perm=draw.maybe(draw.random.permutation(x.ndim).tolist(), 0.8))


@draws("Expand")
def expand(draw):
    shape = draw.shape()
    return draw.case(
        draw.array(draw.broadcastable(shape), draw.dtype()), ints(*draw.broadcastable(shape)), judge="reference"
    )


@draws("Tile")
def tile(draw):
    x = draw.tensor(0, 3)
    return draw.case(x, ints(*(draw.one_of(0, 1, 1, 2, 2, 3) for _ in x.shape)))


@draws("Concat")
def concat(draw):
    shape, dtype = draw.shape(1, 4), draw.dtype()
    axis, parts = draw.axis(len(shape)), []
    for _ in range(draw.int(1, 4)):
        shape[axis] = draw.int(0, 4)
        parts.append(draw.array(shape, dtype))
    return draw.case(*parts, axis=axis)


@draws("Split")
def split(draw):
    shape, count, is_even = draw.shape(1, 3), draw.int(1, 3), draw.chance()
    axis, sizes = draw.axis(len(shape)), [draw.int(2, 4)] * count if is_even else draw.ints(count, 0, 4)
    shape[axis] = sum(sizes) - (is_even and draw.version >= 18 and draw.chance())
    x = draw.array(shape, draw.dtype())
    if is_even:
        return draw.case(x, axis=axis, num_outputs=count, outputs=count)
    return draw.case(x, ints(*sizes), axis=axis, split=sizes, outputs=count)


@draws("Slice")
def slice_(draw):
    x, dtype = draw.tensor(1, 4), draw.dtype(1) if draw.version >= 10 else np.int64
    axes = draw.maybe(draw.axes(x.ndim), 0.8)
    count, far = len(axes or x.shape), int(np.iinfo(dtype).max)
    steps = draw.maybe([draw.one_of(1, 1, 2, 3, -1, -2) for _ in range(count)]) if draw.version >= 10 else None
    starts = [draw.one_of(draw.int(-6, 6), draw.int(0, 1) if step > 0 else far) for step in steps or [1] * count]
    ends = [draw.one_of(draw.int(-6, 6), far if step > 0 else -far - 1) for step in steps or [1] * count]
    return draw.case(
        x, *(listed(row, dtype) for row in (starts, ends, axes, steps)), starts=starts, ends=ends, axes=axes
    )


@draws("DepthToSpace", "SpaceToDepth")
def blocks(draw):
    (batch, channels, height, width), n = draw.ints(4, 1, 3), draw.int(1, 3)
    shape = [channels * n * n, height, width] if draw.op_type == "DepthToSpace" else [channels, height * n, width * n]
    return draw.case(draw.array([batch, *shape], draw.dtype()), blocksize=n, mode=draw.maybe(draw.one_of("DCR", "CRD")))


@draws("Pad")
def pad(draw):
    mode = draw.one_of(None, "constant", "reflect", "edge", *["wrap"] * (draw.version >= 19))
    x = draw.tensor(1, 4, empty=0.1 * (mode in (None, "constant")))
    axes = draw.maybe(draw.axes(x.ndim)) if draw.version >= 18 else None
    sizes = [x.shape[axis] for axis in axes or range(x.ndim)] * 2
    if mode in (None, "constant"):
        pads = [draw.int(-(size // 2), 3) for size in sizes]
    else:
        pads = [draw.int(0, size - 1 if mode == "reflect" else 6) for size in sizes]
    filler = draw.maybe(draw.array([], x.dtype))
    judge = "reference" if mode == "wrap" else None
    return draw.case(x, ints(*pads), filler, listed(axes), mode=mode, pads=pads, value=draw.maybe(1.5), judge=judge)


@draws("Trilu")
def triangle(draw):
    return draw.case(
        draw.tensor(2, 4, special=0.3), draw.maybe(np.array(draw.int(-6, 6))), upper=draw.maybe(draw.int(0, 1))
    )


def positions(draw, shape, size):
    return draw.between(shape, -size * (draw.opset >= 11), size - 1, draw.dtype(1))


@draws("Gather")
def gather(draw):
    x = draw.tensor(1, 3, empty=0)
    axis = draw.axis(x.ndim, 1)
    return draw.case(x, positions(draw, draw.shape(0, 2), x.shape[axis]), axis=axis)


def combining(draw):
    return draw.maybe(
        draw.one_of("none", "add", "mul", *["max", "min"] * (draw.version >= 18)), 0.8 * (draw.version >= 16)
    )


@draws("GatherElements", "ScatterElements", "Scatter")
def by_element(draw):
    x, reduction = draw.tensor(1, 3, empty=0), combining(draw)
    axis, shape = draw.axis(x.ndim), [draw.int(1, size) for size in x.shape]
    indices = positions(draw, shape, x.shape[axis])
    if draw.op_type != "GatherElements" and reduction in (None, "none"):  # repeats are undefined
        indices = np.argsort(draw.array(shape), axis).astype(indices.dtype)
    return draw.case(x, indices, draw.array(shape, x.dtype), axis=axis, reduction=reduction)


@draws("GatherND")
def gather_nd(draw):
    x = draw.tensor(1, 4, empty=0)
    batch = draw.int(0, x.ndim - 1) * (draw.version >= 12)
    shape = [*x.shape[:batch], *draw.shape(0, 2)]
    columns = [positions(draw, shape, size) for size in x.shape[batch : draw.int(batch + 1, x.ndim)]]
    return draw.case(x, np.stack(columns, -1), batch_dims=batch)


@draws("ScatterND")
def scatter_nd(draw):
    x, reduction = draw.tensor(1, 4, empty=0), combining(draw)
    leading = x.shape[: draw.int(1, x.ndim)]
    count = draw.int(0, min(math.prod(leading), 5))
    flat = draw.random.choice(math.prod(leading), count, replace=reduction not in (None, "none"))
    indices = np.stack(np.unravel_index(flat, leading), -1) - ints(*leading) * draw.int(0, 1)
    return draw.case(x, indices, draw.array([count, *x.shape[len(leading) :]], x.dtype), reduction=reduction)


@draws("TensorScatter")
def tensor_scatter(draw):
    cache, mode = draw.tensor(3, 4, empty=0), draw.one_of("linear", "circular")
    axis, shape = draw.one_of(1, -1, -2), list(cache.shape)
    shape[axis] = draw.int(1, shape[axis])
    starts = draw.between(shape[:1], 0, cache.shape[axis] - shape[axis] + 3 * (mode == "circular"))
    return draw.case(cache, draw.array(shape, cache.dtype), draw.maybe(starts), axis=axis, mode=mode)


@draws("OneHot")
def one_hot(draw):
    depth, dtype = draw.int(1, 5), draw.one_of(np.int64, np.int32, np.float32)
    indices = draw.between(draw.shape(1, 3), -depth * (draw.version >= 11), depth + 1).astype(dtype)
    values = draw.array([2], draw.one_of(np.float32, np.int64))
    return draw.case(indices, np.array(depth, dtype), values, axis=draw.maybe(draw.axis(indices.ndim + 1)))


@draws("ReverseSequence")
def reverse_sequence(draw):
    x, time = draw.tensor(2, 3, empty=0), draw.int(0, 1)
    return draw.case(x, draw.between([x.shape[1 - time]], 0, x.shape[time]), batch_axis=1 - time, time_axis=time)


@draws("TopK")
def top_k(draw):
    x = draw.tensor(1, 3, empty=0)
    axis = draw.axis(x.ndim, 1)
    k = draw.int(draw.version < 11, x.shape[axis])
    return draw.case(x, ints(k), k=k, axis=axis, largest=draw.maybe(draw.int(0, 1)), sorted=draw.maybe(1), outputs=2)


def with_repeats(draw, *ranks):
    dtype = draw.dtype()
    return (
        draw.between(draw.shape(*ranks), 0, 2).astype(dtype)
        if is_float(dtype)
        else draw.array(draw.shape(*ranks), dtype)
    )


draws("NonZero")(lambda draw: draw.case(with_repeats(draw, 1, 3)))


@draws("Compress")
def compress(draw):
    x = draw.tensor(1, 3)
    axis = draw.maybe(draw.axis(x.ndim))
    length = x.size if axis is None else x.shape[axis]
    return draw.case(x, draw.array([draw.int(length // 2, length)], np.bool_), axis=axis)


@draws("Unique")
def unique(draw):
    x = draw.between(draw.shape(1, 2, 0), 0, 2).astype(draw.dtype())
    return draw.case(x, axis=draw.maybe(draw.axis(x.ndim)), sorted=draw.maybe(draw.int(0, 1)), outputs=draw.int(1, 4))


@draws("TfIdfVectorizer")
def ngrams(draw):
    x, longest = draw.between(draw.shape(1, 2, 0), 0, 2, draw.dtype()), draw.int(1, 3)
    pool = {"pool_int64s": [0, 2, 0, 1, 1, 1, 2, 0, 1, 0, 2], "ngram_counts": [0, 2, 8]}
    pool |= {
        "ngram_indexes": draw.random.permutation(6).tolist(),
        "weights": draw.maybe([0.5, 1.5, 2.0, 3.0, 4.0, 5.0]),
    }
    lengths = {"min_gram_length": draw.int(1, longest), "max_gram_length": longest, "max_skip_count": draw.int(0, 2)}
    return draw.case(x, mode=draw.one_of("TF", "IDF", "TFIDF"), **pool, **lengths)
