"""Every layer and every function of `nn`, as code that has to mean the same under torch and under pi."""
# ruff: noqa: E501

from tests.pi.twins import cases

_PLAIN_ACTIVATIONS = (
    "ReLU ReLU6 SELU SiLU Mish Hardsigmoid Hardswish LeakyReLU ELU CELU Hardtanh GELU GLU Softplus RReLU"
)
_PLAIN_ACTIVATIONS += (
    " Hardshrink Softshrink Sigmoid LogSigmoid Tanh Tanhshrink Softsign PReLU Identity Dropout AlphaDropout"
)

ACTIVATIONS = cases("\n".join(f"nn.{name}() @ torch.cat([x * 4, odd[1:]])" for name in _PLAIN_ACTIVATIONS.split()))
ACTIVATIONS += cases("""
    nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.ELU(2.0), nn.CELU(0.5), nn.Hardtanh(-0.2, 0.9), nn.Softplus(2, 1)) @@ layer(x), x
    nn.Sequential(nn.GELU("tanh"), nn.Threshold(0.1, -2), nn.Softshrink(0.2), nn.GLU(0), nn.PReLU(4)) @ img
    nn.ModuleList([nn.Softmax(1), nn.Softmin(-1), nn.LogSoftmax(dim=0), nn.Softmax2d(), nn.Dropout2d(), nn.Dropout(0.0)]) @@ [each(img) for each in layer]
    nn.ModuleDict({"a": nn.Dropout1d(), "b": nn.Dropout3d(), "c": nn.Flatten(), "d": nn.Unflatten(1, (2, 2))}) @@ layer["a"](line), layer["b"](vol), layer.c(vol), layer.d(line)
    [f(odd) for f in (F.relu, F.relu6, F.elu, F.selu, F.celu, F.leaky_relu, F.hardtanh, F.hardsigmoid, F.softplus, F.sigmoid, F.tanh, F.logsigmoid, F.hardshrink, F.tanhshrink)]
    [f(h) for f in (F.gelu, F.silu, F.mish, F.hardswish, F.softsign, F.softshrink, F.glu, F.rrelu)], F.threshold(x, 0, 5), F.prelu(x, v), F.softmax(h, -1), F.softmin(x, 0), F.log_softmax(x, 1, dtype=torch.float64)
    F.relu_(x), F.elu_(y), F.leaky_relu_(t), F.hardtanh_(w), x, y, t, w, [f(img, training=False) for f in (F.dropout, F.dropout2d, F.dropout3d, F.alpha_dropout)], F.dropout1d(line, 0.0)
""")

LINEAR = cases("""
    nn.Linear(4, 6) @@ layer(t), layer(v)
    nn.Linear(4, 2, bias=False, dtype=torch.float64) @ x.double()
    nn.Linear(4, 3).half() @ h
    nn.utils.weight_norm(nn.Linear(4, 3)) @ x
    nn.utils.remove_weight_norm(nn.utils.weight_norm(nn.Conv1d(4, 2, 3), dim=None)) @ line
    nn.utils.rnn.pad_sequence([x, y[:1]], batch_first=True, padding_value=2), nn.utils.rnn.pad_sequence([v[:2], v], padding_side="left")
    nn.Bilinear(4, 3, 2) @ x, y[:, :3]
    nn.Embedding(5, 3, padding_idx=-1) @ ids
    nn.Embedding(5, 3, max_norm=0.5) @@ layer(ids), layer.weight
    nn.Embedding.from_pretrained(torch.ones(4, 2)) @ ids
    nn.EmbeddingBag(5, 3) @ ids
    nn.EmbeddingBag(5, 3, mode="sum", padding_idx=2) @ ids.flatten(), torch.tensor([0, 2, 2]), w.flatten()[:6]
    nn.ParameterList([nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(3, 1))]) @@ x * layer[0] + layer[-1]
    nn.ParameterDict({"b": nn.Parameter(torch.ones(4)), "a": nn.Parameter(torch.ones(1))}) @@ x * layer["b"] + layer.a
    F.linear(t, x), F.linear(x, v), F.bilinear(x[:, :3], y, t), F.embedding(ids, w), F.embedding_bag(ids, w, mode="max"), F.one_hot(ids, 5), F.one_hot(labels)
""")

CONVOLUTIONS = cases("""
    nn.Conv1d(4, 6, 3, stride=2, padding=1) @@ layer(line), layer(line[0])
    nn.Conv1d(4, 4, 4, padding="same", groups=2, padding_mode="circular") @ line
    nn.Conv2d(4, 6, (3, 2), padding="same", dilation=(2, 1), bias=False) @ img
    nn.Conv2d(4, 8, 3, (2, 1), (1, 2), groups=4, padding_mode="reflect") @ img
    nn.Conv3d(4, 2, 2, padding="valid") @ vol
    nn.ConvTranspose1d(4, 3, 3, 2, 1, output_padding=1) @@ layer(line), layer(line[0])
    nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2, dilation=(1, 2)) @@ layer(img), layer(img, output_size=(16, 15))
    nn.ConvTranspose3d(4, 2, 2, stride=2, bias=False) @ vol
    nn.Sequential(nn.Unfold((2, 3), padding=1, stride=2), nn.Fold((7, 6), (2, 3), padding=1, stride=2)) @@ layer[:1](img), layer(img), layer(img[0])
    F.conv1d(line, t.mT, padding=2), F.conv2d(img, img[..., :2, :2], v[:2]), F.conv3d(vol, vol), torch.conv2d(img, img, padding="same"), F.unfold(img, 2, 2), F.fold(line, 4, 2)
    F.conv_transpose1d(line, t.permute(2, 0, 1)), F.conv_transpose2d(img, w.view(4, 1, 5, 1), stride=2), F.conv_transpose3d(vol, x.view(4, 1, 1, 3, 1), padding=(0, 1, 0))
""")

_IMAGES = {1: "line", 2: "img", 3: "vol"}
_OF_EACH_RANK = """
    nn.MaxPool{n}d(3, 2, 1, ceil_mode=True) @@ layer({x}), layer({x}[0])
    nn.ModuleList([nn.MaxPool{n}d(2, return_indices=True), nn.MaxUnpool{n}d(2)]) @@ a = layer[0]({x}); a, layer[1](*a), layer[1](*a, {x}.size())
    nn.AvgPool{n}d(3, 2, 1, True, False) @ {x}
    nn.LPPool{n}d(2, 2) @ {x}
    nn.ModuleList([nn.AdaptiveAvgPool{n}d(1), nn.AdaptiveAvgPool{n}d(3), nn.AdaptiveMaxPool{n}d(3, True)]) @@ [each({x}) for each in layer]
    nn.ModuleList([nn.ConstantPad{n}d(1, 2.5), nn.ZeroPad{n}d((1, -1) * {n}), nn.ReflectionPad{n}d(2), nn.ReplicationPad{n}d((2, 0) * {n}), nn.CircularPad{n}d(1)]) @@ [each({x}) for each in layer]
    nn.BatchNorm{n}d(4, eps=0.01) @ {x}
    nn.BatchNorm{n}d(4, momentum=0.3).train() @@ layer({x}), list(layer.buffers())
    nn.InstanceNorm{n}d(4) @@ layer({x}), layer({x}[0])
    F.max_pool{n}d({x}, 2, dilation=2), F.avg_pool{n}d({x}, 2, padding=1), F.lp_pool{n}d({x}.abs(), 3, 2, 1), F.adaptive_avg_pool{n}d({x}, 2), F.adaptive_max_pool{n}d({x}, 2), F.max_unpool{n}d(*F.max_pool{n}d({x}, 2, return_indices=True), 2)
"""
SPATIAL = cases("".join(_OF_EACH_RANK.format(n=n, x=x) for n, x in _IMAGES.items()))
SPATIAL += cases("""
    nn.ModuleList([nn.AvgPool2d((2, 3), divisor_override=2), nn.AdaptiveAvgPool2d((None, 4)), nn.PixelShuffle(2), nn.ChannelShuffle(2)]) @@ [each(img) for each in layer]
    nn.ModuleList([nn.Upsample(scale_factor=2), nn.Upsample((5, 9), mode="bicubic"), nn.UpsamplingNearest2d(4), nn.UpsamplingBilinear2d(scale_factor=1.5), nn.PixelUnshuffle(2)]) @@ [each(img[:, :, 1:]) for each in layer]
    F.interpolate(line, 5, mode="linear"), F.interpolate(vol, scale_factor=1.3, mode="trilinear", align_corners=True), F.interpolate(line, scale_factor=0.7, mode="nearest-exact"), F.interpolate(vol, 3), F.upsample(line, 4)
    F.interpolate(img, (3, 4), mode="bilinear", antialias=True), F.interpolate(img, scale_factor=0.6, mode="area"), F.interpolate(img, scale_factor=(1.7, 0.8), mode="bilinear", recompute_scale_factor=True)
    F.pad(x, (1, 2), value=3), F.pad(i, (-1, 1, 0, 2)), F.pad(line, (-1, 3), "reflect"), F.pad(img, (2, -1, -2, 1), mode="circular"), F.pad(t, (-1, 2, 1, 1), "replicate")
    a = F.affine_grid(t[:, :2, :3], (2, 4, 3, 5), align_corners=False); a, F.grid_sample(img, a, align_corners=False), F.grid_sample(vol, F.affine_grid(t, (2, 4, 2, 3, 2), True), "nearest", "border", True)
    F.pixel_shuffle(img, 2), F.pixel_unshuffle(vol, 2), F.channel_shuffle(line, 2)
""")

NORMALIZATION = cases("""
    nn.BatchNorm1d(4, affine=False, track_running_stats=False) @ x
    nn.BatchNorm1d(4, momentum=None).train() @@ layer(x), layer(y), layer.running_var
    nn.InstanceNorm2d(4, affine=True, track_running_stats=True) @ img
    nn.InstanceNorm1d(4, affine=True, track_running_stats=True).train() @@ layer(line), list(layer.buffers())
    nn.GroupNorm(2, 4) @@ layer(img), layer(x)
    nn.ModuleList([nn.LayerNorm(4), nn.LayerNorm((3, 4), 0.1, bias=False), nn.LayerNorm(4, elementwise_affine=False), nn.RMSNorm(4), nn.RMSNorm([3, 4], 0.1, False)]) @@ [each(t) for each in layer]
    nn.LocalResponseNorm(2, alpha=0.5) @@ layer(img), layer(line)
    F.batch_norm(x, v, p[0]), F.instance_norm(line), F.layer_norm(x, (4,), v), F.rms_norm(x, (4,)), F.group_norm(img, 4, bias=v), F.local_response_norm(vol, 3), F.normalize(x), F.normalize(t, 1, -1)
""")

_MASKS = "causal = torch.ones(5, 5, dtype=torch.bool).triu(1); "
SEQUENCES = cases(f"""
    nn.MultiheadAttention(8, 2, batch_first=True) @@ {_MASKS}layer(seq, seq, seq), layer(seq, memory, memory, need_weights=False), layer(seq, seq, seq, padding, attn_mask=causal, average_attn_weights=False), layer(seq, seq, seq, need_weights=False, attn_mask=causal, is_causal=True)
    nn.MultiheadAttention(8, 4, 0.5, bias=False, add_bias_kv=True, add_zero_attn=True, kdim=4, vdim=3) @@ a = memory.transpose(0, 1); layer(seq.transpose(0, 1), a[..., :4], a[..., 5:], attn_mask=img.reshape(8, 7, 6)[:, :5, :3]), layer(seq[0], x, y[:, :3], m[:, 0] & False)
    nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) @ seq, src_key_padding_mask=padding
    nn.TransformerDecoderLayer(8, 2, 16, activation="gelu", norm_first=True, bias=False) @ seq.transpose(0, 1), memory.transpose(0, 1)
    nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 4, activation=nn.SiLU()), 2, nn.LayerNorm(8), enable_nested_tensor=False) @ seq
    nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 1, 4, batch_first=True), 2) @ memory, seq, memory_key_padding_mask=padding
    nn.Transformer(8, 2, 1, 1, 8, batch_first=True) @ memory, seq, tgt_mask=nn.Transformer.generate_square_subsequent_mask(seq.size(1))
    a = seq.view(2, 5, 4, 2).transpose(1, 2); F.scaled_dot_product_attention(a, a, a, is_causal=True), F.scaled_dot_product_attention(a, a[:, :2], a[:, 2:], ~padding[:, None, None], scale=0.3, enable_gqa=True)
    F.multi_head_attention_forward(t, t, t, 4, 2, torch.cat([x, y, p, x]), None, None, None, False, 0.0, w[:, :4], v, training=False)
    nn.RNN(8, 3, 2, "relu") @@ layer(memory), layer(seq[0])
    nn.GRU(8, 4, batch_first=True, bidirectional=True, bias=False) @ memory, t[:, :2]
    nn.LSTM(8, 4, 2, dropout=0.5, bidirectional=True, proj_size=3) @ memory
    nn.LSTM(8, 4, batch_first=True) @ memory, (x[None, :2], y[None, :2])
    nn.RNNBase("GRU", 8, 2) @@ list(layer.parameters())
    nn.ModuleList([nn.RNNCell(4, 4), nn.GRUCell(4, 4, bias=False), nn.LSTMCell(4, 4)]) @@ layer[0](x, y), layer[1](v), layer[2](x, (y, p))
""")

_SIGNS = "signs = m * 2.0 - 1; "
LOSSES = cases(f"""
    nn.ModuleList([nn.L1Loss(), nn.MSELoss(reduction="sum"), nn.SmoothL1Loss(beta=0.5, reduction="none"), nn.HuberLoss(delta=0.7), nn.MSELoss(reduce=False), nn.PoissonNLLLoss(full=True)]) @@ [each(x, y.abs() * 2) for each in layer]
    nn.CrossEntropyLoss() @@ layer(x, labels), layer(x, p), layer(x[0], labels[0]), layer(img, (img[:, 0] > 0).long())
    nn.CrossEntropyLoss(torch.ones(4), ignore_index=0, label_smoothing=0.2) @@ layer(x, labels)
    nn.NLLLoss(torch.ones(4), reduction="none") @ x, labels
    nn.ModuleList([nn.BCELoss(torch.ones(4)), nn.BCEWithLogitsLoss(pos_weight=torch.ones(4)), nn.KLDivLoss(reduction="batchmean"), nn.MultiLabelSoftMarginLoss()]) @@ [each(p, m.float()) for each in layer]
    nn.ModuleList([nn.SoftMarginLoss(), nn.HingeEmbeddingLoss(0.5), nn.MarginRankingLoss(0.2), nn.CosineEmbeddingLoss(-0.5)]) @@ {_SIGNS}layer[0](x, signs), layer[1](x, signs), layer[2](x, y, signs), layer[3](x, y, signs[:, 0])
    nn.ModuleList([nn.MultiMarginLoss(2), nn.GaussianNLLLoss(full=True), nn.TripletMarginLoss(swap=True), nn.CosineSimilarity(0), nn.PairwiseDistance(1)]) @@ layer[0](x, labels), layer[1](x, y, p[:, 0]), layer[2](x, y, p), layer[3](x, y), layer[4](x, y)
    F.l1_loss(x, y, weight=p), F.mse_loss(x, y, weight=p), F.huber_loss(x, y, weight=p), F.smooth_l1_loss(x, y, beta=0), F.kl_div(x, y, reduction="sum", log_target=True), F.poisson_nll_loss(p, p, False), F.gaussian_nll_loss(x, y, 0.5)
    F.cross_entropy(x, p, p[0], label_smoothing=0.1), F.cross_entropy(x, labels, ignore_index=2, reduction="none"), F.nll_loss(x, labels - 100 * (labels == 0)), F.binary_cross_entropy(m.float(), p), F.binary_cross_entropy_with_logits(x * 50, p, v, reduction="sum")
    {_SIGNS}F.soft_margin_loss(x, signs), F.multilabel_soft_margin_loss(x, p, v), F.multi_margin_loss(x, labels, weight=v, reduction="none"), F.hinge_embedding_loss(x, signs), F.margin_ranking_loss(x, y, signs), F.cosine_embedding_loss(v, x[0], signs[0, 0])
    F.triplet_margin_loss(x, y, p, p=1), F.cosine_similarity(t, x, -1), F.pairwise_distance(x, y, keepdim=True)
""")

ALL = ACTIVATIONS + LINEAR + CONVOLUTIONS + SPATIAL + NORMALIZATION + SEQUENCES + LOSSES
