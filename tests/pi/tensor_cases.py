"""Code that has to mean the same under torch and under pi."""
# ruff: noqa: E501

from tests.pi.twins import cases

OPERATORS = cases("""
    x + y, x - 2, 2 - x, x * i, 3 / x, x / i, x // 0.3, 7 // (i.abs() + 1), x % 0.7, 5 % (i.abs() + 1), -x, +x, abs(i)
    x ** 2, 2 ** x, p ** y, i ** 2, i / 2, i // 4, i % 4, i % -4, x @ w, v @ w, t @ w, v @ v
    x < y, x <= 0, 0 < x, x >= y, i == 2, i != i.flip(0), odd == odd, x == None, x != "text"
    m & (x > 0), m | True, m ^ m.flip(0), ~m, ~i, i & 3, 5 | i, i ^ 6, i << 2, i >> 1, 1 << i.abs(), m + m, m * 2, m + 1.5
    u + u, u - 200, u * i, u + 0.5, u.to(torch.int8) + u, h + x, h * 2.5, h + x[0, 0], i.int() + i[0, 0], 1.1 - h, 3 / h
    x.double() + x, x + x.double().sum(), i + x.double().sum(), x.bfloat16() + h, x.bfloat16() * 3, x * np.float32(2), np.float64(2) * x
    torch.add(x, y, alpha=2), torch.sub(x, 1, alpha=3), torch.add(2, x), torch.div(i, 4, rounding_mode="trunc"), x.div(y, rounding_mode="floor"), torch.rsub(x, 2), torch.rsub(x, y, alpha=2)
    torch.mul(input=x, other=y), torch.true_divide(i, 2), torch.fmod(i, 4), torch.remainder(x, y), torch.pow(2, i.abs()), torch.float_power(p, 2), torch.square(i)
    x += y; x -= 1; x *= 2; x /= 3; x **= 2; i //= 2; i %= 3; i |= 8; h += y; x, i, h
""")

ELEMENTWISE = cases("""
    [getattr(torch, name)(odd) for name in "abs neg exp expm1 exp2 sqrt rsqrt reciprocal sigmoid tanh relu sign sgn".split()]
    [getattr(odd, name)() for name in "log log2 log10 log1p sin cos atan erf erfc floor ceil round trunc fix frac".split()]
    [getattr(p, name)() for name in "tan asin arccos sinh cosh asinh atanh erfinv lgamma digamma i0 logit sinc deg2rad rad2deg".split()]
    [getattr(odd, name)() for name in "isnan isinf isfinite isposinf isneginf signbit nan_to_num logical_not".split()]
    i.sqrt(), i.sigmoid(), i.floor(), m.exp(), x.round(decimals=1), odd.nan_to_num(1, 2, 3), odd.logit(0.1)
    torch.maximum(odd, x), torch.minimum(x, i), torch.max(x, y), x.min(y), odd.fmax(x), torch.atan2(x, y), x.hypot(y), x.copysign(y)
    x.clamp(-0.5, 0.5), x.clamp(min=0), x.clip(max=y), x.clamp(y, y + 1), i.clamp(0.5, 2), x.clamp_min(0), torch.clamp_max(i, 2)
    torch.where(m, x, y), torch.where(m, x, 0), torch.where(m, 1, i), torch.where(m, 1.0, 0), x.where(m, y), x.masked_fill(m, -math.inf), i.masked_fill(m[0], i[0, 0])
    x.lerp(y, 0.3), torch.lerp(x, y, p), x.addcmul(y, p, value=2), torch.addcdiv(x, y, p), torch.xlogy(i, p), x.logaddexp(y), torch.logaddexp2(odd, odd), odd.heaviside(x)
    torch.isclose(x, x + 1e-6 * i), odd.isclose(odd, equal_nan=True), torch.allclose(x, x), torch.equal(x, y), x.equal(w), m.logical_and(i), torch.logical_xor(m, x)
    x.to(torch.int32), x.to("cpu", torch.float64), x.to(i), x.to(dtype=torch.float16, device=x.device), x.type(torch.bool), x.type(torch.LongTensor), i.type_as(h), x.long(), m.float(), i.byte(), x.to(int), x.view(torch.int32)
    torch.special.expit(x), torch.special.erf(x), torch.special.gammaln(p), torch.softmax(x, -1), x.log_softmax(dim=0), i.softmax(1, dtype=torch.float32), torch.selu(x)
""")

REDUCTIONS = cases("""
    t.sum(), t.sum(1), t.sum((0, 2), keepdim=True), t.sum(dim=None), t.sum(axis=-1, keepdims=True), m.sum(), u.sum(0), x.sum(dtype=torch.float64), x.prod(), i.prod(1)
    t.mean(), t.mean(-1), torch.mean(t, [0, 1], True), i.mean(dtype=torch.float32), odd[:, :1].nansum(), odd[:, :1].nanmean(0), m.count_nonzero(), i.count_nonzero(1)
    t.max(), t.max(1), t.min(dim=-1, keepdim=True).values, t.max(0).indices, t.amax((0, 1)), t.amin(), t.aminmax(dim=1), t.argmax(), t.argmin(1, True), odd.max(1)
    t.var(), t.var(1), t.var(-1, False), t.std(False), t.std(dim=(0, 1), keepdim=True, unbiased=False), t.var(1, correction=2), torch.var_mean(t, 1), torch.std_mean(t)
    m.any(), m.all(), m.any(1), m.all(dim=(0, 1), keepdim=True), i.any(0), odd.logsumexp(1), t.logsumexp((0, 1), True), x[0, 0].sum(), x[:0].sum(0)
    t.norm(), t.norm(1, -1), torch.norm(t, dim=(1, 2), keepdim=True), t.norm(math.inf, 0), torch.linalg.norm(x), torch.linalg.norm(x, 1), torch.linalg.vector_norm(t, 3, 1), torch.linalg.matrix_norm(t, math.inf), x.renorm(2, 0, 1.5)
    t.cumsum(1), m.cumsum(-1), x.cumprod(0), x.logcumsumexp(1), odd.cummax(0), i.cummin(1), x.diff(), i.diff(2, 1, prepend=i), x.trace()
    odd.sort(), i.sort(dim=0, descending=True, stable=True), x.argsort(0), torch.topk(t, 2), t.topk(k=1, dim=1, largest=False), x.kthvalue(2), x.median(), x.median(1), x.msort()
    x.quantile(0.3), t.quantile(p[0], 1, True), x.quantile(0.5, 0, interpolation="higher"), torch.searchsorted(v.sort().values, x), torch.bucketize(x, v.sort().values), torch.isin(i, labels)
    torch.cdist(x, y), torch.dist(x, y), torch.cosine_similarity(x, y), torch.pairwise_distance(x, y)
""")

PRODUCTS = cases("""
    x.mm(w), t.bmm(t.mT), x.mv(v), v.dot(v), torch.addmm(w[0], x, w, beta=0.5), torch.baddbmm(t[..., :3], t, t.mT, alpha=2), v.outer(w[0]), x.inner(y), x.kron(y)
    torch.einsum("bij,jk->bik", t, w), torch.einsum("ij,ij->", x, y), torch.einsum("...j,j", t, v), torch.einsum("ii->i", w[:, :4]), torch.einsum("ii", w[:, :4]), torch.einsum("i,j", v, w[0])
    torch.einsum("bqd,bkd->bqk", seq, memory), torch.einsum("ij,jk,lk->li", [x, w, w]), torch.einsum("...ij->...ji", t), torch.einsum("ab,ab->a", x, y[:1]), torch.einsum("ab,ab->a", x, y[:, :1]), torch.einsum("abc->", t)
    torch.tensordot(t, x), torch.tensordot(t, w, ([2], [0])), torch.cross(x, y, 0), torch.linalg.cross(x.T, y.T), w[:, :4].matrix_power(3), w[:, :4].matrix_power(0), torch.linalg.multi_dot([x, w, w.T]), torch.linalg.vecdot(x, y)
""")

SHAPES = cases("""
    t.view(-1), t.view(6, 4), t.reshape((4, -1)), torch.reshape(t, [24]), t.view_as(t.mT), t.flatten(), t.flatten(1), x[0, 0].flatten(), t.unflatten(-1, (2, -1)), t.mT.ravel()
    t.permute(2, 0, 1), t.permute(dims=(1, 0, 2)), t.transpose(0, -1), x.t(), x.T, t.mT, t.movedim(0, -1), t.moveaxis((0, 1), (1, 0)), t.swapaxes(0, 1), t.mT.contiguous()
    t.unsqueeze(-1), t[:1, :, :1].squeeze(), t[:1].squeeze(0), t.squeeze(1), t[:1, :1].squeeze((0, 1)), v.expand(2, -1), v.expand_as(t), v.broadcast_to((2, 4)), torch.broadcast_tensors(v, t)
    t.split(3, -1), t.split([1, 2], dim=1), torch.split(tensor=t, split_size_or_sections=1), t.chunk(3, 2), t.chunk(2, dim=1), t.unbind(1), t.tensor_split(3, -1), t.tensor_split([1, 3], 2), x.hsplit(2), t.vsplit(2), t.dsplit([1])
    t.narrow(1, 1, 2), t.narrow(-1, -2, 2), t.select(1, -1), x.diagonal(1), t.unfold(2, 2, 1), x.as_strided((2, 2), (1, 5), 1), list(x), torch.atleast_2d(v), torch.atleast_3d(x, v), torch.atleast_1d(v[0])
    torch.cat([x, y]), torch.cat((x, i), dim=-1), torch.concat([x, x[:0]]), torch.stack([x, y], -1), torch.stack((v, v), axis=0), torch.hstack([x, y]), torch.vstack([v, x]), torch.dstack([x, y]), torch.column_stack([labels, i])
    x.repeat(2, 1, 3), x.tile(2), torch.tile(x, (2, 1)), x.repeat_interleave(2), x.repeat_interleave(2, dim=0), x.repeat_interleave(labels, 0), torch.repeat_interleave(labels)
    t.flip(0, 2), torch.flip(t, [1]), x.fliplr(), x.flipud(), x.roll(1), t.roll((1, -1), (0, 2)), x.roll(shifts=2, dims=1), x.rot90(), x.rot90(2), x.rot90(-1), x.tril(), t.triu(1), v.diag(), v.diag(-1), x.diag(1), x.diag_embed(1, 0, 2), x.diagflat()
    torch.meshgrid(v, x[:, 0], indexing="ij"), torch.meshgrid([v, x[:, 0], w[0]], indexing="xy"), t.size(), t.size(-1), t.dim(), t.numel(), len(t), t.shape[1:].numel(), t.mT.stride(), t.mT.is_contiguous(), torch.broadcast_shapes((3, 1), (4,))
""")

CREATION = cases("""
    torch.zeros(2, 3), torch.ones((2,), dtype=torch.int32), torch.zeros([]), torch.full((2, 2), 7), torch.full([1], True), torch.full(size=(2,), fill_value=1.5), torch.empty(0, 2), torch.ones(x.shape, device=x.device)
    torch.zeros_like(i), torch.ones_like(x, dtype=torch.bool), torch.full_like(u, 3), x.new_zeros(2, 3), i.new_ones((2,)), h.new_full((2,), 4), x.new_tensor([1, 2]), i.new([3]), torch.eye(3), torch.eye(2, 3, dtype=torch.long)
    torch.arange(5), torch.arange(1, 4.0), torch.arange(5, 0, -2), torch.arange(0, 1, step=0.25), torch.arange(3, dtype=torch.float64), torch.linspace(0, 1, 5), torch.logspace(0, 2, steps=3), torch.hann_window(6), torch.tril_indices(3, 3)
    torch.tensor(1), torch.tensor(1.5), torch.tensor([True]), torch.tensor([[1, 2.5]]), torch.tensor([]), torch.tensor(np.ones(2)), torch.tensor([1], dtype=torch.half), torch.as_tensor(x), torch.tensor([x[0, 0], 2]), torch.LongTensor([1, 2]), torch.Tensor([1, 2]), torch.from_numpy(np.arange(40.0)) + 1
    torch.finfo(torch.bfloat16).min, torch.finfo(x.dtype).eps, torch.iinfo(u.dtype).max, x.dtype.is_floating_point, torch.is_tensor(x), isinstance(i, torch.LongTensor), isinstance(i, torch.FloatTensor), str(torch.result_type(i, 1.0)).split(".")[-1]
""")

INDEXING = cases("""
    t[0], t[-1, 1], t[1, 2, 3], t[:, 1:], t[..., ::2], t[None, :, None], t[:, -5:10, 3:1], t[...], t[()], t[0, ..., None], t[np.int64(1)], t[labels[1]]
    t[[1, 0]], t[:, [2, 0], 1:], t[[0, 1], :, [1, -1]], t[:, ids[:, :2].clamp(max=2), ids[:, 1:]], t[0, :, [1, 2]], t[..., labels], t[np.array([1])], t[[]], w[ids], w[ids.int()], t[:, None, [0]], t[True], t[range(2)]
    x[m], t[:, m], x[m[:, 0]], x[m[:, 0], 1:], x[x > 100], x.masked_select(m), m.nonzero(), torch.where(m), i.nonzero(as_tuple=True), torch.argwhere(i), x[m].sum(), x[: labels[0]]
    i.unique(), i.unique(return_inverse=True, return_counts=True), torch.unique_consecutive(ids), ids.unique(dim=1), labels.bincount(), torch.arange(labels[0].item()), x * x.max().item() + i.sum().item() / 2
    x.gather(1, ids), x.index_select(1, labels), x.take(ids), x.take_along_dim(labels[:, None], 1), x.scatter(1, labels[:, None], 9), x.scatter(1, labels[None], y), x.scatter_add(1, ids, y), x.scatter_reduce(1, ids, y, "amax", include_self=False)
    x.index_add(1, labels, y[:, :3], alpha=2), x.index_copy(1, labels, y[:, :3]), x.index_fill(1, labels, -1), x.index_put((ids[0, :2], ids[1, :2]), v[:2], accumulate=True), x.masked_scatter(m, y), x.select_scatter(v, 0, 1), x.slice_scatter(y[:, :2], 1, 0, 4, 2)
    x[0] = 1; x[1, 1:] = v[:3]; x[..., -1] = labels; x[2, 0] = y[0, 0]; t[:, ::2] = v; t[None, 0] += y; i[0] = 2.7; x, t, i
    x[m] = 0; y[y > 0] *= 2; t[:, m] = v[:1]; p[m[:, 0]] = v; i[[0, 2]] = i[1].clone(); w[[0, 1], [2, 3]] = v[:2]; w[:, labels] = 5; x, y, t, p, i, w
""")

IN_PLACE = cases("""
    a = x.view(-1); b = x[1]; a.mul_(2); b.add_(1); x.t()[0].zero_(); x, a, b
    a, b = t.chunk(2, -1); a.copy_(b); b.relu_(); t.permute(2, 0, 1)[1:3, 0].neg_(); t.unbind(1)[2].fill_(3); t, a, b
    a = x.clone(); b = x.detach(); c = x.contiguous(); d = x.float(); e = x.double(); f = x + 0; x.exp_(); a, b, c, d, e, f
    a = x.t().contiguous(); b = x.t().reshape(-1); c = x.reshape(2, 6); d = t[:, :, :2].reshape(6, 2); x.zero_(); t.zero_(); a, b, c, d
    x.diagonal().add_(1); y.unfold(1, 2, 2)[:, 0].zero_(); p.as_strided((2,), (5,), 1).fill_(7); v.expand(2, 4)[1].mul_(2); w.view(torch.int32)[0].bitwise_and_(0x7FFF0000); x, y, p, v, w
    x.clamp_(0, 1).sqrt_().pow_(3).sub_(y, alpha=2).masked_fill_(m, 2).lerp_(y, 0.5).addcmul_(y, y).tril_().cumsum_(0); i.eq_(0); y.scatter_(1, labels[:, None], 0).index_add_(0, labels[1:2], p[:1]); x, i, y
    a = x.detach(); a.unsqueeze_(0).transpose_(1, 2).squeeze_(); a[0] = 0; w.fill_diagonal_(1); y.data.mul_(2); torch.add(y, 1, out=p); torch.relu_(t); torch.max(y, 0, out=(v, i[0])); x, a, w, y, p, t, v, i
    a = x[[0]]; b = x[m]; c = x.flip(0); d = x.repeat(1, 1); e = torch.cat([x]); f = F.dropout(x, training=False); g = F.pad(x, (0, 0)); F.relu(x, inplace=True); a, b, c, d, e, f, g
    a = torch.zeros(3, 4); a[:, 0::2] = x[:, :2].sin(); b = torch.tensor([1.0, 2.0]); b[0] = x.sum(); b += 1; a, b
""")

ALL = OPERATORS + ELEMENTWISE + REDUCTIONS + PRODUCTS + SHAPES + CREATION + INDEXING + IN_PLACE
