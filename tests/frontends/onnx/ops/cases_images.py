"""Convolutions, pools, resizing, sampling and boxes."""

import math

import numpy as np

from tests.frontends.onnx.ops.drawing import draws, ints, is_float


def windows(draw, rank, dilates=True, automatic=True):
    """The sizes of an image, and the attributes of windows that fit it."""
    kernel = draw.ints(rank, 1, 4 if rank < 3 else 2)
    auto_pad = draw.maybe(draw.one_of("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), 0.5 * automatic)
    dilates = dilates and (draw.schema is None or "dilations" in draw.schema.attributes)
    is_same = "SAME" in (auto_pad or "")
    # ONNX Runtime pads wrongly for dilations, or crops where a stride exceeds the window.
    dilations = draw.maybe(draw.ints(rank, 1, 2), 0.4 * (dilates and not is_same))
    strides = draw.maybe([draw.int(1, size if is_same else 3) for size in kernel], 0.7)
    pads = [draw.int(0, size - 1) for size in kernel]
    pads += pads if draw.chance() else [draw.int(0, size - 1) for size in kernel]
    lengths = [(size - 1) * gap + draw.int(1, 7) for size, gap in zip(kernel, dilations or [1] * rank, strict=True)]
    lengths = [max(length, 2) for length in lengths]
    pads = draw.maybe(pads, 0.8) if auto_pad in (None, "NOTSET") else None
    return lengths, {
        "kernel_shape": kernel,
        "auto_pad": auto_pad,
        "dilations": dilations,
        "strides": strides,
        "pads": pads,
    }


def convolution_shapes(draw, rank):
    (lengths, options), group = windows(draw, rank), draw.one_of(1, 1, 2, 3)
    inputs, outputs = draw.one_of(1, 2, 5), draw.one_of(1, 3, 9)
    filters = [group * outputs, inputs, *options["kernel_shape"]]
    options |= {"group": group, "kernel_shape": draw.maybe(options["kernel_shape"])}
    return [draw.int(1, 2), group * inputs, *lengths], filters, options


@draws("Conv")
def convolution(draw):
    (image, filters, options), dtype = convolution_shapes(draw, draw.one_of(1, 2, 2, 3)), draw.dtype()
    bias = draw.maybe(draw.array(filters[:1], dtype))
    return draw.case(draw.array(image, dtype), draw.array(filters, dtype), bias, tolerance=1e-4, **options)


@draws("ConvTranspose")
def transposed_convolution(draw):
    rank, dtype = draw.one_of(1, 2, 2, 3), draw.dtype(where=lambda dtype: dtype != np.float64)
    image, (outputs, _, *kernel), options = convolution_shapes(draw, rank)
    steps, gaps = (options[name] or [1] * rank for name in ("strides", "dilations"))
    options["output_padding"] = draw.maybe([draw.int(0, step - 1) for step in steps])
    if draw.chance(0.3) and options["auto_pad"] != "VALID":
        whole = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(image[2:], steps, kernel, gaps, strict=True)]
        options |= {
            "pads": None,
            "output_shape": [n - draw.int(1 - s, k - 1) for n, s, k in zip(whole, steps, kernel, strict=True)],
        }
    weight = draw.array([image[1], outputs // options["group"], *kernel], dtype)
    return draw.case(
        draw.array(image, dtype), weight, draw.maybe(draw.array([outputs], dtype)), tolerance=1e-4, **options
    )


def count_windows(lengths, options):
    rank = len(lengths)
    steps, gaps, pads = (
        options["strides"] or [1] * rank,
        options["dilations"] or [1] * rank,
        options["pads"] or [0] * 2 * rank,
    )
    rows = zip(lengths, options["kernel_shape"], steps, gaps, pads, pads[rank:], strict=False)
    return [(n + before + after - (k - 1) * d - 1) // s + 1 for n, k, s, d, before, after in rows]


@draws("DeformConv")
def deformable_convolution(draw):
    (lengths, options), (batch, group, shifts), dtype = (
        windows(draw, 2, automatic=False),
        draw.ints(3, 1, 2),
        draw.dtype(),
    )
    counts, taps = count_windows(lengths, options), shifts * math.prod(options["kernel_shape"])
    x, weight = (
        draw.array([batch, 4, *lengths], dtype),
        draw.array([2 * group, 4 // group, *options["kernel_shape"]], dtype),
    )
    offset, mask = (draw.array([batch, taps * n, *counts], dtype) for n in (2, 1))
    bias = draw.maybe(draw.array([2 * group], dtype))
    return draw.case(
        x, weight, offset, bias, draw.maybe(mask), group=group, offset_group=shifts, tolerance=1e-4, **options
    )


@draws("MaxPool", "AveragePool", "LpPool")
def pool(draw):
    lengths, options = windows(draw, draw.one_of(1, 2, 2, 3))
    x = draw.array([*draw.ints(2, 1, 3), *lengths], draw.dtype())
    options |= {name: draw.maybe(draw.int(0, 1), 0.8) for name in ("ceil_mode", "count_include_pad", "storage_order")}
    if options["dilations"] and options["ceil_mode"]:  # there ONNX's node tests contradict ONNX Runtime
        options["count_include_pad"] = 0
    return draw.case(x, p=draw.maybe(draw.int(1, 3)), outputs=draw.int(1, 2), **options)


@draws("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(draw):
    return draw.case(draw.tensor(3, 5, empty=0), p=draw.maybe(draw.int(1, 3)))


@draws("MaxUnpool")
def unpool(draw):
    lengths, options = windows(draw, draw.int(1, 3), automatic=False)
    counts = [count + 1 for count in count_windows(lengths, options)]  # the padding may hide all of a single window
    x = draw.array([*draw.ints(2, 1, 2), *counts], draw.dtype())
    lengths = [length + step for length, step in zip(lengths, options["strides"] or [1] * len(lengths), strict=True)]
    indices = draw.between(x.shape, 0, math.prod(x.shape[:2]) - 1)
    return draw.case(x, indices, draw.maybe(ints(*x.shape[:2], *lengths)), judge="reference", **options)


@draws("Col2Im")
def columns_to_image(draw):
    lengths, options = windows(draw, draw.int(2, 3), automatic=False)
    shape = [
        draw.int(1, 2),
        draw.int(1, 2) * math.prod(options["kernel_shape"]),
        math.prod(count_windows(lengths, options)),
    ]
    x = draw.array(shape, draw.dtype(where=is_float))
    return draw.case(x, ints(*lengths), ints(*options["kernel_shape"]), **options)


_MAPPINGS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize")


@draws("Resize", "Upsample")
def resize(draw):
    mode = draw.one_of("nearest", "linear", *["cubic"] * (draw.version >= 11))
    dtype = draw.one_of(np.float32, np.uint8, np.int32, np.float16) if mode == "nearest" else draw.dtype(where=is_float)
    x = draw.array([*draw.ints(2, 1, 2), *draw.ints(2, 2, 9)], dtype)
    scales = [1, 1, *(draw.one_of(1, 1.5, 1.7, 2, 3, *(0.5, 0.6, 0.75) * (draw.op_type == "Resize")) for _ in range(2))]
    if draw.version < 11:
        return draw.case(x, np.float32(scales), mode=mode, scales=[float(scale) for scale in scales])
    extra = ["half_pixel_symmetric"] * (draw.version >= 19) + ["tf_half_pixel_for_nn"] * (
        draw.version == 11 and mode == "nearest"
    )
    mapping, axes = (
        draw.one_of(*_MAPPINGS, *extra),
        draw.maybe(draw.one_of([2, 3], [3, 2], [-1]), 0.5 * (draw.version >= 18)),
    )
    dims, options = axes or range(4), {"mode": mode, "axes": axes, "coordinate_transformation_mode": mapping}
    sizes = draw.maybe(ints(*(x.shape[dim] if dim in (0, 1) else draw.int(1, 13) for dim in dims)), 0.5)
    roi = np.float32([]) if draw.version == 11 else None
    if mapping == "tf_crop_and_resize":
        roi = np.float32(
            [side if dim in (0, 1) else side + draw.one_of(-0.23, 0.11, 0.31) for side in (0, 1) for dim in dims]
        )
    if sizes is not None and axes:
        options["keep_aspect_ratio_policy"] = draw.one_of("stretch", "not_larger", "not_smaller")
    if mode == "nearest":
        options["nearest_mode"] = draw.maybe(
            draw.one_of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"), 0.8
        )
    else:
        options |= {"antialias": draw.int(0, 1), "exclude_outside": draw.int(0, 1), "cubic_coeff_a": draw.maybe(-0.5)}
    scales = (
        np.float32([scales[dim] for dim in dims]) if sizes is None else np.float32([]) if draw.version == 11 else None
    )
    judge = "onnxruntime" if mode == "nearest" and mapping != "tf_crop_and_resize" else "reference"
    return draw.case(x, roi, scales, sizes, extrapolation_value=draw.maybe(7.0), judge=judge, tolerance=1e-4, **options)


@draws("GridSample")
def grid_sample(draw):
    mode, rank = draw.one_of("linear", "nearest", "cubic"), 2
    if draw.version < 20:
        mode = mode if mode == "nearest" else f"bi{mode}"
    elif mode != "cubic":
        rank = draw.int(2, 3)
    x = draw.array([2, draw.int(1, 3), *draw.ints(rank, 2, 6)], draw.dtype(where=is_float))
    grid = draw.between([2, *draw.ints(rank, 1, 4), rank], -1.9, 1.9, x.dtype)
    padding = draw.maybe(draw.one_of("zeros", "border", "reflection"), 0.9)
    return draw.case(x, grid, mode=mode, padding_mode=padding, align_corners=draw.int(0, 1), tolerance=1e-4)


@draws("AffineGrid")
def affine_grid(draw):
    rank = draw.int(2, 3)
    theta = draw.array([2, rank, rank + 1], draw.dtype())
    return draw.case(theta, ints(2, 3, *draw.ints(rank, 1, 5)), align_corners=draw.int(0, 1))


@draws("RoiAlign", "MaxRoiPool")
def regions(draw):
    x, count = draw.array([2, draw.int(1, 3), *draw.ints(2, 3, 9)], draw.one_of(np.float32, np.float16)), draw.int(1, 5)
    starts, images = draw.between([count, 2], -2, 7, np.float32), draw.between([count], 0, 1)
    rois = np.concatenate([starts, starts + draw.between([count, 2], 0.1, 8, np.float32)], 1)
    scale, (height, width) = draw.maybe(draw.one_of(0.5, 1.25)), draw.ints(2, 1, 4)
    if draw.op_type == "MaxRoiPool":
        return draw.case(x, np.c_[images, rois].astype(x.dtype), pooled_shape=[height, width], spatial_scale=scale)
    options = {"output_height": height, "output_width": width, "sampling_ratio": draw.int(0, 2), "spatial_scale": scale}
    options["coordinate_transformation_mode"] = draw.maybe(draw.one_of("half_pixel", "output_half_pixel"))
    return draw.case(x, rois.astype(x.dtype), images, mode=draw.one_of("avg", "max"), tolerance=1e-4, **options)


@draws("NonMaxSuppression")
def suppression(draw):
    batch, classes, count = draw.int(1, 2), draw.int(1, 3), draw.one_of(0, 1, 6, 30, 30)
    boxes, scores = (
        draw.between([batch, count, 4], 0, 4, np.float32),
        draw.between([batch, classes, count], 0, 9) / np.float32(9),
    )
    limits = (
        ints(draw.one_of(0, 2, 5, 1 << 62)),
        np.float32([draw.one_of(0, 0.2, 0.5)]),
        np.float32([draw.one_of(0, 0.5, 2)]),
    )
    return draw.case(
        boxes, np.float32(scores), *(draw.maybe(limit, 0.85) for limit in limits), center_point_box=draw.int(0, 1)
    )
