"""A call of each operator in the table. `a`, `b` and `c` are 3 by 3 floats, `i` holds indices and `m` is a mask."""

UNARY = """
    abs absolute acos acosh all any argmax argmin argsort asin asinh atan atanh ceil clone cos cosh count_nonzero
    deg2rad detach diag diag_embed diagonal digamma erf erfc erfinv exp exp2 expm1 flatten fliplr flipud floor frac
    isfinite isinf isnan isneginf isposinf lgamma log log10 log1p log2 logical_not logit max mean median min nan_to_num
    nanmean nansum neg negative nonzero norm numel prod rad2deg ravel reciprocal relu round rsqrt sgn sigmoid sign
    signbit sin sinc sinh sqrt square squeeze std sum t tan tanh trace tril triu trunc unique var amax amin diff
    empty_like ones_like rand_like randn_like zeros_like bernoulli is_floating_point inverse det pinverse msort
"""
METHODS = """
    contiguous cpu data_ptr dim element_size get_device is_contiguous ndimension nelement size stride tolist
    requires_grad_ zero_ normal_ uniform_ exponential_
"""
ACTIVATIONS = """
    celu dropout dropout1d elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish normalize relu6
    selu silu softplus softshrink softsign tanhshrink alpha_dropout gumbel_softmax pdist
"""
BINARY = """
    add allclose atan2 cdist copysign dist div divide eq equal floor_divide fmax fmin fmod ge gt hypot isclose
    isin kron le logaddexp logical_and logical_or logical_xor lt matmul maximum minimum mm mul multiply ne pow remainder
    sub subtract tensordot true_divide xlogy clamp clip clamp_min clamp_max searchsorted heaviside
"""
PAIRED = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_similarity cross_entropy hinge_embedding_loss
    huber_loss kl_div l1_loss linear mse_loss pairwise_distance poisson_nll_loss smooth_l1_loss soft_margin_loss
"""
ALONG_AN_AXIS = "cumprod cumsum log_softmax logcumsumexp logsumexp softmax unsqueeze roll"
LISTED = "cat concat concatenate stack hstack vstack dstack column_stack"
OTHERS = """
    a.view(9); a.reshape(9); a.view_as(b); a.reshape_as(b); a.expand_as(b); a.expand(3, 3); a.transpose(0, 1)
    a.permute(1, 0); a.unflatten(0, (1, 3)); a.chunk(3)[0]; a.split(1)[0]; a.unbind()[0]; a.tensor_split(3)[0]
    a.narrow(0, 0, 1); a.select(0, 0); a.gather(0, i[None]); a.index_select(0, i); a.repeat(1, 2); a.tile(2)
    a.repeat_interleave(2); a.movedim(0, 1); a.moveaxis(0, 1); a.swapaxes(0, 1); a.swapdims(0, 1); a.flip(0)
    a.unfold(0, 1, 1); a.broadcast_to(3, 3); a.masked_select(m); a.take(i); a.take_along_dim(i[None], 0); a.rot90()
    a.topk(1)[0]; a.sort()[0]; a.kthvalue(1)[0]; a.cummax(0)[0]; a.cummin(0)[0]; a.aminmax()[0]; a.multinomial(1)
    torch.var_mean(a)[0]; torch.std_mean(a)[0]; a[0, 0].item(); a.quantile(0.5); a.renorm(2, 0, 1.0)
    a.new_zeros(1); a.new_ones(1); a.new_empty(1); a.new_full((1,), 1); a.new_tensor([1]); a.new(1)
    torch.full_like(a, 1); torch.as_tensor(a); torch.tensor(a); torch.normal(a, b); torch.bucketize(a, b[0])
    a.to(b); a.type(b.dtype); a.type_as(b); a.half(); a.float(); a.double(); a.bfloat16(); a.long(); a.int(); a.short()
    a.bool(); a.byte(); a.detach().numpy(); a.clone().copy_(b); a.clone().fill_(b[0, 0]); a.clone().fill_diagonal_(0)
    a.masked_fill(m, b[0, 0]); a.index_fill(0, i, 1.0); torch.where(m, a, b); torch.outer(a[0], b[0]); torch.max(a, b)
    a.index_add(0, i, b); a.clone().index_add_(0, i, b); a.index_copy(0, i, b); a.index_put((i,), b)
    a.clone().index_put_((i,), b); a.index_reduce(0, i, b, "amax"); a.scatter(0, i[None], b); a.masked_scatter(m, b)
    a.scatter_add(0, i[None], b); a.clone().scatter_add_(0, i[None], b); a.scatter_reduce(0, i[None], b, "sum")
    a.put(i, b[0]); a.lerp(b, 0.5); torch.lerp(a, c, b); a.clone().lerp_(b, 0.5); a.clone().add_(b); a.clone().pow_(2)
    a.clone().exp_(); a.clone().addmm_(b, c); a.addcmul(b, c); a.addcdiv(b, c); torch.dot(a[0], b[0])
    torch.vdot(a[0], b[0]); torch.cross(a, b, dim=1); torch.mv(a, b[0]); torch.bmm(a[None], b[None])
    torch.addmm(a, b, c); torch.addmv(a[0], b, c[0]); torch.addr(a, b[0], c[0]); torch.addbmm(a, b[None], c[None])
    torch.baddbmm(a[None], b[None], c[None]); torch.einsum("ij,jk", a, b); torch.chain_matmul(a, b, c)
    torch.linalg.multi_dot([a, b, c]); torch.linalg.vecdot(a, b); torch.linalg.vector_norm(a)
    torch.linalg.matrix_norm(a); torch.linalg.inv(a); torch.linalg.solve(a, b); torch.linalg.svdvals(a)
    torch.linalg.qr(a)[0]; torch.linalg.svd(a)[0]; torch.linalg.eigh(a)[0]
    torch.testing.assert_close(a, b, atol=9, rtol=9); torch.matmul(a, b, out=c.clone()); torch.exp(a, out=b.clone())
    a @ b; a ** 2; a * b; a.mean() * b; a[0, 0] * b
    a.sum(0) * b; a.softmax(0, dtype=b.dtype); a.mean(0); a < b
    F.linear(a, c, b[0]); F.bilinear(a, c, b[None]); F.prelu(a, b[0]); F.embedding(i, a); F.glu(a[:2], 0)
    F.softmin(a, 0); F.threshold(a, 0.5, 0); F.one_hot(i); F.pad(a, (1, 1)); F.pad(a[None], (1, 1), mode="reflect")
    F.conv1d(a[None], b[None]); F.conv2d(a[None, None], b[None, None]); F.conv_transpose1d(a[None], b[:, None])
    F.conv3d(a[None, None, None], b[None, None, None]); F.conv_transpose2d(a[None, None], b[None, None])
    F.conv_transpose3d(a[None, None, None], b[None, None, None]); F.scaled_dot_product_attention(a, b, c)
    F.scaled_dot_product_attention(a, c, c, attn_mask=b); F.layer_norm(a, (3,), b[0]); F.layer_norm(a, (3,))
    F.group_norm(a, 1, b[0], b[1]); F.rms_norm(a, (3,), b[0]); F.batch_norm(a, b[0], b[1]); F.unfold(a[None, None], 1)
    F.instance_norm(a[None], weight=b[0], bias=b[1]); F.interpolate(a[None], 4); F.fold(a[None], (1, 3), 1)
    F.interpolate(a[None, None], 4, mode="bilinear"); F.interpolate(a[None], 2, mode="area")
    F.grid_sample(a[None, None], b[None, None, :, :2]); F.pixel_shuffle(a[None], 1); F.pixel_unshuffle(a[None], 1)
    F.max_pool1d(a, 1); F.max_pool2d(a[None], 1); F.max_pool3d(a[None, None], 1); F.avg_pool1d(a, 1)
    F.avg_pool2d(a[None], 1); F.avg_pool3d(a[None, None], 1); F.adaptive_avg_pool1d(a, 2); F.adaptive_max_pool1d(a, 2)
    F.adaptive_avg_pool2d(a[None], 2); F.adaptive_max_pool2d(a[None], 2); F.dropout2d(a[None, None])
    F.dropout3d(a[None, None, None]); F.nll_loss(a, i); F.nll_loss(a, i, b[0]); F.cross_entropy(a, i)
    F.cross_entropy(a, i, weight=b[0]); F.margin_ranking_loss(a, b, c); F.triplet_margin_loss(a, b, c)
    F.cosine_embedding_loss(a, b, i); F.multi_margin_loss(a, i); F.multilabel_soft_margin_loss(a, b)
    F.binary_cross_entropy(a, c, b); F.binary_cross_entropy_with_logits(a, c, pos_weight=b[0])
"""
SAMPLES = [
    *(f"torch.{name}(a)" for name in UNARY.split()),
    *(f"a.clone().{name}()" for name in METHODS.split()),
    *(f"F.{name}(a)" for name in ACTIVATIONS.split()),
    *(f"torch.{name}(a, b)" for name in BINARY.split()),
    *(f"F.{name}(a, b)" for name in PAIRED.split()),
    *(f"torch.{name}(a, 0)" for name in ALONG_AN_AXIS.split()),
    *(f"torch.{name}([a, b])" for name in LISTED.split()),
    *(call.strip() for line in OTHERS.strip().splitlines() for call in line.split(";")),
]

# Each is made in the dtype of `b` and called as `layer`.
LAYERS = {
    "layer(a)": """
        Linear(3,3) LayerNorm(3) LayerNorm(3,elementwise_affine=False) RMSNorm(3) GroupNorm(1,3) BatchNorm1d(3) PReLU()
        ReLU() LeakyReLU() GELU() SiLU() Mish() ELU() Sigmoid() LogSigmoid() Tanh() Softplus() Softmax(0) LogSoftmax(0)
        Dropout() Identity() Flatten() Hardswish() ReLU6() MaxPool1d(1) AdaptiveAvgPool1d(1) ReflectionPad1d(1)
        Conv1d(3,3,1) ConvTranspose1d(3,3,1) GRUCell(3,3) RNNCell(3,3)
    """,
    "layer(a[None])": """
        InstanceNorm1d(3) InstanceNorm1d(3,affine=True) Upsample(4) AvgPool2d(1) ZeroPad2d(1) Conv2d(1,1,1)
        TransformerEncoderLayer(3,1,4)
    """,
    "layer(a[None, :, :2])": """
        TransformerEncoderLayer(2,2,4,batch_first=True).eval()
    """,
    "layer(x := a[None, :, :2], x, x)[0]": "MultiheadAttention(2,2) MultiheadAttention(2,2,batch_first=True).eval()",
    "layer(a[None])[0]": "LSTM(3,3) GRU(3,3) RNN(3,3)",
    "layer(a, b)": """
        MSELoss() L1Loss() SmoothL1Loss() HuberLoss() BCELoss() BCEWithLogitsLoss() KLDivLoss() CosineSimilarity()
        Bilinear(3,3,3)
    """,
    "layer(a, i)": "CrossEntropyLoss() CrossEntropyLoss(b[0]) NLLLoss(weight=b[0])",
    "layer(i)": "Embedding(3,3)",
}
LAYER_SAMPLES = [
    f"(layer := nn.{layer}.to(b.device, b.dtype), {call})[1]" for call in LAYERS for layer in LAYERS[call].split()
]
