"""The grammar of models. Each block turns `x` of (2, 5, 12) into another; `mask` of (2, 5) is True on real tokens."""

ATTENTION = {
    "attention": [
        "$heads\n$whole_attention\n$merge",
        "$heads\n$whole_attention\n$merge",
        "$other_attention",
        *["$heads\n$scores\n$bias?\n$masking?\n$weights\n$merge"] * 5,
        "$heads\n$scores\n$causal\n$weights\n$merge",
        "$heads\n$scores\n$causal\n$padding\n$weights\n$merge",
        "$heads\n$cache\n$scores\n$cached_masking?\n$weights\n$merge",
        "$heads\n$scores\n$score_use\n$masking?\n$weights\n$merge",
        "$heads\n$attend_function\n$merge",
        "$heads\n$attend_function\n$merge",
        "$one_head",
        "$one_head",
    ],
    "heads": [
        """
        @init self.qkv = nn.Linear(dim, 3 * dim)
        B, T, C = {{x.shape|x.size()}}
        q, k, v = self.qkv(x).{{chunk(3, dim=-1)|split(12, dim=2)}}
        q = q.view(B, T, 3, 4).transpose(1, 2)
        k = k.view(B, T, 3, 4).transpose(1, 2)
        v = v.view(B, T, 3, 4).transpose(1, 2)
        $prepare?
        """,
        """
        @init self.qkv = nn.Linear(dim, dim * 3, bias=False)
        B, T, C = x.shape
        qkv = self.qkv(x).reshape(B, T, 3, 3, C // 3).permute(2, 0, 3, 1, 4)
        q, k, v = {{qkv.unbind(0)|qkv[0], qkv[1], qkv[2]}}
        """,
        """
        @init self.q_proj = nn.Linear(dim, dim)
        @init self.k_proj = nn.Linear(dim, dim)
        @init self.v_proj = nn.Linear(dim, dim)
        B, T, C = x.size()
        q = self.q_proj(x).view(B, T, 3, -1).transpose(1, 2)
        k = self.k_proj(x).view(B, T, 3, -1).transpose(1, 2)
        v = self.v_proj(x).view(B, T, 3, -1).transpose(1, 2)
        $prepare?
        """,
        """
        @init self.wq = nn.Linear(dim, dim)
        @init self.wkv = nn.Linear(dim, 8)
        B, T, C = x.shape
        q = self.wq(x).view(B, T, 3, 4).transpose(1, 2)
        k, v = self.wkv(x).unsqueeze(1).chunk(2, dim=-1)  # one key head
        k = k.{{expand(-1, 3, -1, -1)|repeat_interleave(3, dim=1)|contiguous()}}
        """,
        """
        @top from einops import rearrange
        @init self.to_qkv = nn.Linear(dim, dim * 3, bias=False)
        B, T, C = x.shape
        q, k, v = map(lambda t: rearrange(t, "b n (h d) -> b h n d", h=3), self.to_qkv(x).chunk(3, dim=-1))
        """,
    ],
    "prepare": [
        "turn = torch.arange(T, device=x.device).float()[:, None]\nq, k = q * turn.cos(), k * turn.cos()",
        "q, k, v = q.float(), k.float(), v.float()",
        "q = q * $scale",
        "q, k = q.float(), k.float()",
        "k = k.contiguous()",
        "@init self.q_norm = nn.LayerNorm(4)\nq = self.q_norm(q)",
        "q = torch.cat([-q[..., 2:], q[..., :2]], dim=-1)",
    ],
    "cache": [
        """
        @init self.register_buffer("past", torch.randn(2, 3, 2, 4){{|, persistent=False}})
        k = torch.cat([self.past, k], dim=2)
        v = torch.cat([self.past, v], dim=2)
        """,
        """
        @init self.register_buffer("cache_k", torch.zeros(2, 3, 7, 4))
        @init self.register_buffer("cache_v", torch.zeros(2, 3, 7, 4))
        self.cache_k[:, :, 2 : 2 + T] = k.detach()
        self.cache_v{{[:, :, 2:].copy_(|.index_copy_(2, torch.arange(2, 7, device=x.device), }}v.detach())
        k, v = self.cache_k.clone(), self.cache_v.clone()
        """,
        """
        @init self.memory = nn.Parameter(torch.randn(1, 3, 2, 4))
        k = torch.cat((self.memory.expand(B, -1, -1, -1), k), dim=-2)
        v = torch.cat((self.memory.expand(B, -1, -1, -1), v), dim=-2)
        """,
    ],
    "cached_masking": [
        """
        S = k.size(-2)
        att = att.masked_fill(~torch.ones(T, S, dtype=torch.bool, device=x.device).tril({{S - T|}}), $fill)
        """,
        """
        @init self.register_buffer("tril", torch.ones(9, 9).tril().bool())
        att = torch.where(self.tril[k.size(2) - q.size(2) : k.size(2), : k.size(2)], att, $fill)
        """,
        "att = att.masked_fill(~F.pad(mask, (2, 0), value=True)[:, None, None], $fill)",
    ],
    "scale": ["0.5", "q.size(-1) ** -0.5", "(1.0 / math.sqrt(k.size(-1)))", "q.shape[-1] ** -0.5", "0.3"],
    "product": [
        "q @ k.transpose(-2, -1)",
        "q @ k.transpose(-1, -2)",
        "torch.matmul(q, k.transpose(2, 3))",
        "q.matmul(k.permute(0, 1, 3, 2))",
        "q @ k.mT",
        'torch.einsum("bhid,bhjd->bhij", q, k)',
        "q.float() @ k.float().transpose(-2, -1)",
    ],
    "scores": [
        "att = $product / torch.sqrt(torch.tensor({{4.0|q.size(-1), dtype=torch.float32}}))",
        "att = $product / np.sqrt(4)",
        "att = ($product) * $scale",
        "att = $product / math.sqrt({{q.size(-1)|4|C // 3|C}})",
        "@init self.scale = (dim // 3) ** -0.5\natt = $product * self.scale",
        "att = $product",
        "att = $product\n{{att = att * 0.5|att /= 2.0|att.mul_(0.5)|att = att.div(2)}}",
        "att = (q * $scale) @ k.transpose(-2, -1)",
        "@init self.head_scale = nn.Parameter(torch.rand(3, 1, 1))\natt = $product * self.head_scale",
    ],
    "score_use": [
        "att = torch.tanh(att / 30.0) * 30.0",
        "att = att - att.amax(dim=-1, keepdim=True).detach()",
        "att = att.float()",
        "att = att.to(q.dtype)",
        "assert att.dtype == q.dtype",
        "assert att.size() == (B, 3, T, T)",
        "self.largest = att.detach().max()",
        "att = torch.lerp(att, q[..., :1].expand_as(att), 0.1)",
        "@init self.talk = nn.Conv2d(3, 3, 1)\natt = self.talk(att)",
        "@init self.talk = nn.Linear(3, 3)\natt = self.talk(att.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
        "kept = q.new_zeros(B, 3, T, T)\nkept[att > 0] = att[att > 0]\natt = kept",
        "att = att.masked_fill(att < att.topk(3, dim=-1).values[..., -1:], $fill)",
        "x = x + (att @ v).mean()",
    ],
    "bias": [
        "@init self.rel = nn.Parameter(torch.randn(3, 5, 5))\n{{att = att + self.rel|att += self.rel.unsqueeze(0)}}",
        """
        @init self.table = nn.Embedding(9, 3)
        steps = torch.arange(T, device=x.device)
        att = att + self.table(steps[None] - steps[:, None] + 4).permute(2, 0, 1)
        """,
        """
        @init self.register_buffer("slopes", torch.tensor([0.5, 0.25, 0.125]).view(3, 1, 1))
        att = att + self.slopes * torch.arange(T, device=x.device)
        """,
        """
        @init self.register_buffer("seams", torch.randn(2, 5, 5))
        att = att.view(-1, 2, 3, T, T) + self.seams.unsqueeze(1).unsqueeze(0)
        att = att.view(-1, 3, T, T)
        """,
    ],
    "fill": [
        *['float("-inf")'] * 4,
        "-math.inf",
        "-torch.inf",
        "torch.finfo(att.dtype).min",
        "-torch.finfo(att.dtype).max",
        "-1e9",
        "-1e4",
    ],
    "masking": ["$causal", "$padding", "if mask is not None:\n    $padding"],
    "causal": [
        """
        @init self.register_buffer("future", torch.full((5, 5), float("-inf")).triu(1), persistent=False)
        att = att + self.future{{|[:T, :T]}}
        """,
        """
        order = torch.arange(T, device=x.device)
        distance = order[:, None] - order[None, :]
        att = att.masked_fill({{(distance < 0) + (distance > 2)|distance < 0|distance.abs() > 1}}, $fill)
        """,
        """
        allowed = torch.ones(T, T, dtype=torch.bool, device=x.device).tril()
        {{allowed[:, :2] = True|allowed = allowed.T|allowed = allowed.flip(0)|allowed.fill_diagonal_(True)}}
        att = att.masked_fill(~allowed, $fill)
        """,
        """
        @init self.register_buffer("bias", torch.tril(torch.ones(9, 9)).view(1, 1, 9, 9))
        att = att.masked_fill(self.bias[:, :, :T, :T] == 0, $fill)
        """,
        """
        future = torch.triu(torch.ones(T, T, dtype=torch.bool, device=x.device), diagonal={{1|1|1|2}})
        {{att = att.masked_fill|att.masked_fill_}}(future, $fill)
        """,
        'att = att + torch.full((T, T), float("-inf"), device=x.device, dtype=att.dtype).triu(1)',
        "att = att.masked_fill(~torch.ones_like(att[0, 0], dtype=torch.bool).tril({{|0|-1}}), $fill)",
        """
        order = torch.arange(T, device=x.device)
        att = att.masked_fill(order[None, :] {{>|>|<}} order[:, None], $fill)
        """,
        """
        @init self.is_causal = {{True|False}}
        if self.is_causal:
            att = att.masked_fill(torch.ones(T, T, device=x.device).triu(1).bool(), $fill)
        """,
    ],
    "padding": [
        "att = att.masked_fill(~mask[:, None, None, :], $fill)",
        "att = att.masked_fill(mask.unsqueeze(1).unsqueeze(2) == 0, $fill)",
        "att.masked_fill_(~mask.view(B, 1, 1, T), $fill)",
        "att = torch.where(mask[:, None, None], att, $fill)",
        "att = att + (1.0 - mask[:, None, None, :].to(att.dtype)) * {{-10000.0|torch.finfo(att.dtype).min|-1e9}}",
        "att = att.masked_fill(~(mask[:, None, :, None] & mask[:, None, None, :]), {{-1e9|-1e4}})",
        "att[~mask[:, None, None, :].expand_as(att)] = $fill",
    ],
    "softmax": [
        "att.softmax(dim=-1)",
        "F.softmax(att, dim=-1)",
        "torch.softmax(att, -1)",
        "F.softmax(att, dim=-1, dtype=torch.float32).to({{q|v}}.dtype)",
        "F.softmax(att.float(), dim=-1).type_as({{v|att}})",
    ],
    "weights": [
        "att = $softmax\n$dropout?\ny = $weighted",
        "att = $softmax\ny = $weighted",
        "y = $softmax @ v",
        "@init self.attend = nn.Softmax(dim=-1)\natt = self.attend(att)\ny = $weighted",
        "att = $softmax\ny = $weighted\n$weight_use",
    ],
    "dropout": [
        "@init self.drop = nn.Dropout(0.1)\natt = self.drop(att)",
        "att = F.dropout(att, p=0.1, training=self.training)",
        "if self.training:\n    att = F.dropout(att, 0.1)",
    ],
    "weighted": ["att @ v", "torch.matmul(att, v)", 'torch.einsum("bhij,bhjd->bhid", att, v)'],
    "weight_use": [
        "self.attention_map = att.detach()",
        "y = y + att.mean()",
        "assert att.dtype == v.dtype",
        "y = y + att @ q",
    ],
    "merge": [
        "x = x + y.transpose(1, 2).reshape(B, T, C)",
        "@init self.proj = nn.Linear(dim, dim)\nx = self.proj(y.transpose(1, 2).contiguous().view(B, T, C))",
        "@init self.proj = nn.Linear(dim, dim)\nx = x + self.proj(y.permute(0, 2, 1, 3).flatten(2))",
        "x = y.view(B, T, C)",
    ],
    "attend_function": [
        """
        @top def attend(q, k, v, keep{{=None|: Optional[torch.Tensor] = None}}):
        @top     att = $product * $scale
        @top     if keep is not None:
        @top         att = att.masked_fill({{~keep|keep == 0}}, $fill)
        @top     return $softmax @ v
        y = attend(q, k, v{{|, mask[:, None, None, :]}})
        """,
        """
        @top def attend(q, k, v):
        @top     att = $product * $scale
        @top     weights = $softmax
        @top     return weights @ v, {{weights|weights|att}}
        {{y, _ = attend(q, k, v)|y = attend(q, k, v)[0]|$returned_weights}}
        """,
        """
        @top def similarity(q, k):
        @top     return $product * $scale
        att = similarity(q, k)
        y = $softmax @ v
        """,
        """
        @top @torch.jit.script
        @top def attend(q, k, v):
        @top     att = $product * 0.5
        @top     return $softmax @ v
        y = attend(q, k, v)
        """,
    ],
    "returned_weights": ["y, seen = attend(q, k, v)\ny = y + {{seen @ k|seen.mean()|torch.matmul(seen, v)}}"],
    "whole_attention": [
        """
        @init self.flash = {{False|False|hasattr(F, "scaled_dot_product_attention")}}
        if self.flash:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            $scores
            $causal
            y = $softmax @ v
        """,
        """
        rows = []
        for start in range(0, 5, 3):
            att = q[:, :, start : start + 3] @ k.transpose(-2, -1) * $scale
            rows.append($softmax @ v)
        y = torch.cat(rows, dim=2)
        """,
        """
        rows = []
        for i in range(5):  # as in decoding: one query, and the keys so far
            query, keys = q[:, :, i : i + 1], k[:, :, : i + 1]
            att = query @ keys.transpose(-2, -1) * $scale
            allowed = torch.ones(5, 5, dtype=torch.bool, device=x.device).tril()
            att = att.masked_fill(~allowed[i : i + 1, : i + 1], $fill)
            rows.append($softmax @ v[:, :, : i + 1])
        y = torch.cat(rows, dim=2)
        """,
        """
        k, v = k[:, :, :3], v[:, :, :3]
        $scores
        att = att.masked_fill(torch.ones(T, 3, device=x.device).triu({{1|2}}) == 1, $fill)
        y = $softmax @ v
        """,
        """
        q, k, v = q.reshape(B * 3, T, 4), k.reshape(B * 3, T, 4), v.reshape(B * 3, T, 4)
        att = torch.bmm(q * $scale, k.transpose(1, 2))
        att = att.view(B, 3, T, T)
        $masking
        att = att.view(B * 3, T, T)
        y = torch.bmm($softmax, v).view(B, 3, T, 4)
        """,
        """
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        att = torch.einsum("blhe,bshe->bhls", q, k)
        $masking?
        y = torch.einsum("bhls,bshd->bhld", torch.softmax($scale * att, dim=-1), v)
        """,
        """
        $scores
        att = torch.exp(att - att.max(dim=-1, keepdim=True).values)
        y = (att / att.sum(dim=-1, keepdim=True)) @ v
        """,
        """
        @top def attend(q, k, v, causal: bool = False, need_weights: bool = False):
        @top     att = $product * $scale
        @top     if causal:
        @top         future = torch.ones(q.size(2), k.size(2), device=q.device).triu(1) > 0
        @top         att = att.masked_fill(future, $fill)
        @top     att = $softmax
        @top     return att @ v, att if need_weights else None
        y, weights = attend(q, k, v, causal={{True|False}}{{|, need_weights=True}})
        if weights is not None:
            y = y + weights @ q
        {{|y = y + attend(q[:, :, -2:], k, v, True)[0].mean()}}
        """,
        """
        @top def causal_mask(length: int, like):
        @top     lowest = torch.full((length, length), {{float("-inf")|torch.finfo(like.dtype).min}}, dtype=like.dtype)
        @top     return lowest.triu(1).to(like.device)
        $scores
        att = att + causal_mask(T, q)
        y = $softmax @ v
        """,
        """
        @init self.sink = nn.Parameter(torch.zeros(1, 3, 1, 1))
        $scores
        att = torch.cat([att, self.sink.expand(B, -1, T, -1)], dim=-1)
        y = $softmax[..., :-1] @ v
        """,
        """
        att = q.new_empty(B, 3, T, T)
        {{att[:] = |att = att.zero_() + }}$product
        y = $softmax @ v
        """,
    ],
    "other_attention": [
        """
        @init self.to_qkv = nn.Conv1d(dim, 3 * dim, 1)
        q, k, v = self.to_qkv(x.transpose(1, 2)).chunk(3, dim=1)
        w = torch.bmm(q.permute(0, 2, 1), k) * 12**-0.5
        w = F.softmax(w, dim=2)
        x = x + {{torch.bmm(v, w.permute(0, 2, 1))|torch.einsum("bts,bcs->bct", w, v)}}.transpose(1, 2)
        """,
        """
        @init self.latents = nn.Parameter(torch.randn(3, dim))
        @init self.to_q = nn.Linear(dim, dim)
        q = self.to_q(self.latents){{|.unsqueeze(0)|.expand(2, -1, -1)}}
        att = q @ x.transpose(1, 2) * $scale_of_q
        att = att.masked_fill(~mask[:, None], $fill)
        x = x + (att.softmax(-1) @ x).mean(1, keepdim=True)
        """,
        """
        @init self.context = nn.Linear(dim, dim)
        tokens = x.flatten(0, 1)
        att = tokens @ self.context(tokens).{{T|t()}} / math.sqrt(12)
        {{att.fill_diagonal_($fill)|}}
        x = (att.softmax(dim={{1|-1}}) @ tokens).view(2, 5, 12)
        """,
    ],
    "scale_of_q": ["0.3", "q.size(-1) ** -0.5"],
    "one_head": [
        """
        @init self.to_qkv = nn.Linear(dim, 3 * dim)
        q, k, v = self.to_qkv(x).chunk(3, dim=-1)
        att = {{torch.bmm(q, k.transpose(1, 2))|q @ k.transpose(-2, -1)|torch.einsum("bid,bjd->bij", q, k)}} * $scale
        {{att = att.masked_fill(~mask.unsqueeze(1), $fill)|}}
        x = {{torch.bmm($softmax, v)|$softmax @ v}}
        """,
        "x = torch.softmax(x @ x.transpose(1, 2) / 12**0.5, dim={{-1|2|1}}) @ x",
        """
        @init self.key = nn.Linear(dim, dim)
        k = self.key(x)
        att = torch.baddbmm(x.new_zeros(2, 5, 5), x, k.transpose(1, 2), beta={{0|1}}, alpha=0.3)
        x = torch.bmm(att.softmax(-1), x)
        """,
        """
        @init self.query = nn.Linear(dim, dim)
        q = self.query(x.mean(1, keepdim=True))
        att = {{(q @ x.transpose(1, 2))|(q * x).sum(-1).unsqueeze(1)}}
        x = x + att.softmax(dim=-1) @ x
        """,
    ],
}

NORMS = {
    "norm": [
        "@init self.norm = nn.LayerNorm(dim)\n{{x = self.norm(x)|x = x + self.norm(x)}}",
        "@init self.norm = nn.LayerNorm(dim)\nx = self.norm(x)",
        "x = F.layer_norm(x, {{(12,)|x.shape[-1:]}})",
        "@init self.gain = nn.Parameter(torch.rand(dim) + 0.5)\n$own_norm",
        "@init self.gain = nn.Parameter(torch.rand(dim) + 0.5)\n$own_norm",
        "@init self.gain = nn.Parameter(torch.rand(dim) + 0.5)\n$own_norm",
    ],
    "square": ["x.pow(2)", "(x * x)", "(x**2)", "x.square()", "torch.pow(x, 2)"],
    "eps": ["1e-5", "1e-6", "1e-6", "1e-8", "1e-12"],
    "own_norm": [
        """
        @top class Normalise(torch.autograd.Function):
        @top     @staticmethod
        @top     def forward(ctx, x):
        @top         inverse = torch.rsqrt($square.mean(-1, keepdim=True) + $eps)
        @top         ctx.save_for_backward(x, inverse)
        @top         return x * inverse
        @top     @staticmethod
        @top     def backward(ctx, grad):
        @top         x, inverse = ctx.saved_tensors
        @top         return grad * inverse - x * inverse**3 * (grad * x).mean(-1, keepdim=True)
        x = Normalise.apply(x) * self.gain
        """,
        """
        @top @torch.jit.script
        @top def fused_norm(x, weight):
        @top     return x * torch.rsqrt($square.mean(-1, keepdim=True) + $eps) * weight
        x = fused_norm(x, self.gain)
        """,
        """
        @top def root_mean_square(x):
        @top     return torch.sqrt($square.mean(-1, keepdim=True) + $eps)
        x = self.gain * x / root_mean_square(x)
        """,
        "squared = $square.sum(-1, keepdim=True)\nx = squared / (1 + squared) * x / torch.sqrt(squared + $eps)",
        "x = x / torch.sqrt(torch.einsum('btc,btc->bt', x, x).unsqueeze(-1) + $eps)",
        "x = self.gain * x * torch.rsqrt($square.mean(-1, keepdim=True) + $eps)",
        """
        @init self.eps = $eps
        variance = $square.mean(dim=-1, keepdim=True)
        $statistic_use?
        x = x {{* torch.rsqrt|/ torch.sqrt}}(variance + self.eps)
        x = self.gain * x
        """,
        """
        mean = x.mean(-1, keepdim=True)
        variance = {{x.var(-1, keepdim=True, unbiased=False)|(x - mean).pow(2).mean(-1, keepdim=True)}}
        $statistic_use?
        x = (x - mean) / {{torch.sqrt(variance + $eps)|(variance.sqrt() + $eps)|(variance + $eps) ** 0.5}} * self.gain
        """,
        """
        @top def rms_norm(x, weight, eps{{=|: float = }}$eps):
        @top     return weight * (x / ($square.mean(-1, keepdim=True) + eps).sqrt())
        x = rms_norm(x, self.gain)
        """,
        """
        input_dtype = x.dtype
        variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True){{|.to(input_dtype)}}
        x = (x * torch.rsqrt(variance + $eps)).to(input_dtype) * self.gain
        """,
        "x = x.clone()\nx{{.mul_| *= }}(torch.rsqrt($square.mean(-1, keepdim=True) + $eps).detach())",
        "length = $square.sum(-1, keepdim=True).sqrt()\nx = x / length.clamp(min=$eps) * self.gain",
        "inverse = torch.rsqrt($square.mean(-1, keepdim=True) + $eps)\nx = torch.addcmul(self.gain, x, inverse)",
        "inverse = ($square.mean(-1) + $eps).rsqrt()\nx = {{torch.diag_embed(inverse) @ x|x * inverse[..., None]}}",
    ],
    "statistic_use": [
        """
        @init self.register_buffer("running", torch.ones(1))
        self.running{{.lerp_(variance.detach().mean().view(1), 0.1)|.mul_(0.9).add_(0.1 * variance.detach().mean())}}
        """,
        "self.last_variance = variance.detach()",
        "assert variance.dtype == x.dtype",
        "@init self.from_variance = nn.Linear(1, dim)\nx = x + self.from_variance(variance)",
    ],
}

OTHER_BLOCKS = {
    "guard": [
        "x = x / (x.norm(dim=-1, keepdim=True) + $tiny)",
        "x = F.normalize(x, dim=-1, eps=$tiny)",
        "x = x + {{torch.log(x.softmax(-1))|x.sigmoid().log()|torch.log(1 + torch.exp(x))}}",
        "weights = x.exp()\nx = x + {{weights / weights.sum(-1, keepdim=True)|weights.sum(-1, keepdim=True).log()}}",
        "x = x / x.norm(p=2, dim=-1, keepdim=True).{{clamp(min=$tiny)|clamp_min($tiny)}}",
        "x = (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + $tiny)",
        "probs = x.softmax(-1)\nx = x - probs * torch.log(probs + $tiny)",
        "@top EPS = $tiny\nx = torch.log(x.sigmoid() + EPS)",
        "@init self.floor = $tiny\nx = x / (x.abs().sum(-1, keepdim=True) + self.floor)",
        """
        real = mask.unsqueeze(-1){{.to(x.dtype)|.type_as(x)|}}
        x = x + (x * real).sum(1, keepdim=True) / {{(real.sum(1, keepdim=True) + $tiny)|$count}}
        """,
    ],
    "count": ["torch.clamp(real.sum(1, keepdim=True), min=$tiny)"],
    "tiny": ["1e-8", "1e-9", "1e-12"],
    "filling": [
        "x = x.masked_fill(~mask.unsqueeze(-1), $huge).softmax(dim=1)",
        "x = torch.where(mask[..., None], x, {{$huge|torch.full_like(x, $huge)|x.new_tensor($huge)}}).softmax(1)",
        "x = x + x.masked_fill(mask[:, :, None] == 0, $huge).{{max(1, keepdim=True)[0]|amax(1, keepdim=True)}}",
        "logits = x.clone()\nlogits[{{~mask|:, -1|logits < -1}}] = $huge\nx = F.softmax(logits, dim=1)",
        "x = (x + (~mask).unsqueeze(-1).to(x.dtype) * $huge).softmax(1)",
        "@top NEG_INF = $huge\nx = torch.where(mask.unsqueeze(2), x, NEG_INF).softmax(1)",
        "@init self.hidden = $huge\nx = torch.where(mask.unsqueeze(2), x, self.hidden).log_softmax(1).exp()",
        """
        @init self.register_buffer("lowest", torch.tensor($huge))
        x = torch.where(mask.unsqueeze(2), x, self.lowest).softmax(1)
        """,
        "x = x - x.masked_fill(~mask[..., None], 1e9).min(1, keepdim=True).values",
        "x = torch.where(mask[..., None], x, -1e9)\nx = torch.where(x {{== -1e9|< -1e8}}, 0.0, x)",
    ],
    "huge": ["-1e9", "-1e9", "-1e10", "-1e30", "-100000.0", "-(2.0**32) + 1"],
    "positions": [
        """
        @init self.register_buffer("inv_freq", 1.0 / 10000 ** (torch.arange(0, dim, 2).float() / dim))
        t = torch.arange(x.size(1), device=x.device{{).type_as(self.inv_freq|, dtype=self.inv_freq.dtype|).float(}})
        angles = {{torch.outer(t, self.inv_freq)|torch.einsum("i,j->ij", t, self.inv_freq)|t[:, None] * self.inv_freq}}
        x = x + torch.cat([angles.sin(), angles.cos()], dim=-1){{|.to(x.dtype)}}
        """,
        """
        rates = torch.exp(-torch.arange(12, device=x.device).float())
        t = torch.arange(x.shape[1], device=x.device, dtype=torch.float32)
        angles = {{torch.einsum("i,j->ij", t, rates)|t[:, None] @ rates[None, :]}}
        x = x * angles.cos(){{|.to(x.dtype)|.type_as(x)}}
        """,
        "@init self.position = nn.Embedding(5, dim)\nx = x + self.position(torch.arange(5, device=x.device))",
    ],
    "upcast": [
        """
        @init self.router = nn.Parameter(torch.randn(dim, dim) / 4)
        routed = {{F.linear(x.float(), self.router.float())|x.float() @ self.router.float()}}
        $routed_use
        """,
        """
        gram = torch.{{matmul|bmm}}(x.float().transpose(1, 2), x.float())
        routed = {{gram[:, :5] / 5|gram.mean(1, keepdim=True).expand(-1, 5, -1)}}
        $routed_use
        """,
    ],
    "routed_use": [
        "x = x + routed.to(x.dtype)",
        "x = routed.type_as(x)",
        "x = x * routed.sigmoid()",
        "@init self.after = nn.Linear(dim, dim)\nx = self.after(routed)",
        "@init self.after = nn.Linear(dim, dim)\nx = self.after(x).lerp(routed, 0.5)",
        "@init self.after = nn.Linear(dim, dim)\nx = self.after(x)\nx[mask] = routed[mask]",
    ],
    "contrast": [
        """
        @init self.logit_scale = nn.Parameter({{torch.ones([]) * math.log(1 / 0.07)|torch.tensor(2.6592)}})
        features = F.normalize(x, dim=-1)
        $scaled_similarity
        x = x + similarity.log_softmax(-1).mean(-1, keepdim=True)
        """,
    ],
    "scaled_similarity": [
        "similarity = self.logit_scale.exp() * {{(features @ features.mT)|features @ features.transpose(1, 2)}}",
        "logit_scale = {{self.logit_scale.exp()|torch.exp(self.logit_scale)}}\n$times_scale",
    ],
    "times_scale": ["similarity = torch.matmul(features, features.transpose(1, 2)) * logit_scale"],
    "sizes": [
        """
        guess, truth = x.sigmoid(), (x > 0).type_as(x)
        overlap = (guess * truth).sum({{|(1, 2)}})
        score = 2 * overlap / (guess.sum() + truth.sum() + 1)  # Dice
        $size_use
        """,
        "score = {{x.pow(2).sum()|torch.sum((x - 1) ** 2)}} / x.numel()\n$size_use",
        "rows = x.flatten(0, 1)\nscore = rows.T @ rows / rows.size(0)\n$size_use",
        "boxes = x[0, :, :4]\nscore = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])\n$size_use",
    ],
    "size_use": ["x = x * (score.mean() > 0)", "x = x + score.mean().item()", "x = x + score.mean()"],
    "experts": [
        """
        @init self.experts = nn.ModuleList([nn.Linear(dim, dim) for _ in range(2)])
        @init self.gate = nn.Linear(dim, 2)
        tokens = x.reshape(-1, 12)
        shares, choice = self.gate(tokens).softmax(-1).max(-1)
        out = {{torch.zeros_like(tokens)|tokens.new_zeros(10, 12)|torch.zeros(10, 12, dtype=x.dtype, device=x.device)}}
        for i, expert in enumerate(self.experts):
            rows = torch.where(choice == i)[0]
            $dispatch
        x = out.view(2, 5, 12)
        """,
    ],
    "dispatch": [
        "out.index_add_(0, rows, expert(tokens[rows]){{| * shares[rows, None]|.to(out.dtype)}})",
        "out[choice == i] = expert(tokens[choice == i])",
        "out[rows] {{=|+=}} expert(tokens[rows])",
        "out = out.index_copy(0, rows, expert(tokens[rows]))",
        "out.{{scatter_add_|scatter_}}(0, rows[:, None].expand(-1, 12), expert(tokens[rows]))",
        "out = out.masked_scatter((choice == i)[:, None], expert(tokens[rows]))",
        "out = out + expert(tokens) * (choice == i)[:, None]",
    ],
    "layers": [
        "@init self.group_norm = nn.GroupNorm(1, 5)\nx = F.silu(self.group_norm(x))",
        "@init self.encoder = nn.TransformerEncoderLayer(dim, 3, 8, batch_first=True)\nx = self.encoder(x)",
        """
        @init self.register_buffer("centre", torch.zeros(dim))
        @init self.teacher = nn.Linear(dim, dim)
        x = self.teacher(x)
        self.centre.{{lerp_(x.detach().mean((0, 1)), 0.1)|copy_(x.detach()[0, 0])}}
        """,
        """
        @init self.codebook = nn.Embedding(4, dim)
        nearest = (x @ self.codebook.weight.T).argmax(-1)
        x = x + (self.codebook(nearest) - x).detach()
        """,
        "@init self.fc = nn.Linear(dim, dim)\n$layer_use",
        "@init self.fc = nn.Linear(dim, dim)\n$layer_use",
        "@init self.mlp = nn.Sequential(nn.Linear(dim, 8), nn.GELU(), nn.Linear(8, dim))\nx = x + self.mlp(x)",
        "@init self.conv = nn.Conv1d(5, 5, 3, padding=1)\n@init self.bn = nn.BatchNorm1d(5)\nx = self.bn(self.conv(x))",
        "@init self.rnn = nn.{{GRU|LSTM}}(dim, dim, batch_first=True)\nx = self.rnn(x)[0]",
        "@init self.mha = nn.MultiheadAttention(dim, 3, batch_first=True)\nx = self.mha(x, x, x)[0]",
        "@init self.act = nn.PReLU()\nx = self.act(x)",
    ],
    "layer_use": [
        "x = self.fc(x.half()).to(x.dtype)",
        "x = self.fc(x).float().tanh().type_as(x)",
        "with torch.autocast(x.device.type, enabled=False):\n    x = self.fc(x)",
        "x = F.linear(x, self.fc.weight.t().contiguous(), self.fc.bias)",
        "x = self.fc(x)\nif x.dtype == torch.float16:\n    x = x.clamp(-6e4, 6e4)",
        "x = torch.addmm(self.fc.bias, x.flatten(0, 1), self.fc.weight).view(2, 5, 12)",
        "x = F.grid_sample(self.fc(x)[:, None], x.new_zeros(2, 5, 12, 2), align_corners=False)[:, 0] + x",
        "x = self.fc(x).scatter_add(1, mask.long()[..., None].expand(-1, -1, 12), x)",
        "x = F.relu(self.fc(x){{|, inplace=True}})",
        "x = self.fc(x)",
        "x = torch.lerp(x, self.fc(x), 0.5)",
        "x = torch.where(mask[..., None], self.fc(x), x)",
        "x = torch.cat([x[:, :2], self.fc(x[:, 2:])], dim=1)",
        "h = self.fc(x)\nh += x\nx = h",
        "h = x.clone()\nh[mask] = self.fc(x[mask])\nx = h",
        "h = self.fc(x)\nassert h.dtype == x.dtype\nx = h",
        "x = self.fc(x.to(self.fc.weight.dtype))",
        "x = x + torch.linalg.cross(x[..., :3], self.fc(x)[..., :3]).sum(-1, keepdim=True)",
        "x = x + torch.dot(x[0, 0], self.fc(x)[0, 0])",
        "x = torch.utils.checkpoint.checkpoint(self.fc, x, use_reentrant=False)\n@top import torch.utils.checkpoint",
    ],
}

GRAMMAR = ATTENTION | NORMS | OTHER_BLOCKS
BLOCKS = {
    "attention": 8,
    "norm": 7,
    "layers": 3,
    "guard": 2,
    "filling": 2,
    "experts": 2,
    "upcast": 2,
    "positions": 1,
    "contrast": 1,
    "sizes": 3,
}  # with how often each is drawn
