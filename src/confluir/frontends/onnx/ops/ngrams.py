"""TfIdfVectorizer on integers."""

from itertools import pairwise

import numpy as np

from confluir import dtypes
from confluir.formula import maximum
from confluir.frontends.onnx.builder import tensor
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit


def _occurrences(x: Tensor, grams: np.ndarray, gap: int) -> Tensor:
    """Of each row of `grams` along the last dimension, with its items `gap` apart."""
    length = grams.shape[1]
    starts = ops.arange(maximum(x.shape[-1] - (length - 1) * gap, 0))
    padded = ops.pad(x, [0], [(length - 1) * gap])  # keeps the reads in bounds where nothing fits
    windows = emit("index.Tensor", padded, [*[None] * (x.rank - 1), starts.unsqueeze(1) + ops.arange(length) * gap])
    return ((windows.unsqueeze(-2) != tensor(grams)).sum(-1) == 0).sum(-2)


@converts("TfIdfVectorizer")
def count_ngrams(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    weights: list[float] | None = None,
) -> Tensor:
    counts = []
    for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1):
        grams = np.array(pool_int64s[start:end], np.int64).reshape(-1, length)
        gaps = range(1, 2 + max_skip_count * (length > 1)) if min_gram_length <= length <= max_gram_length else ()
        nothing = ops.full([*x.shape[:-1], len(grams)], 0, dtypes.int64)
        counts += [sum((_occurrences(x.to(dtypes.int64), grams, gap) for gap in gaps), nothing)] if len(grams) else []
    found = ops.minimum(ops.cat(counts, -1).to(dtypes.float32), {"TF": np.inf, "TFIDF": np.inf, "IDF": 1}[mode])
    found = found * tensor(np.array(weights, np.float32)) if weights and mode != "TF" else found
    zeros = ops.full([*x.shape[:-1], max(ngram_indexes) + 1], 0, dtypes.float32)
    return emit("scatter_add", zeros, -1, tensor(np.array(ngram_indexes)).expand(found.shape), found)
