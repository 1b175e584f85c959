"""Attention as people write it. Each is the body of `forward(self, q, k, v, keep, holes, bias)`; see helpers.MODEL."""

# Both fixes are offered.
EXPRESSIBLE = {
    "a copy of q changed": "s = q @ k.mT\nother = q.clone()\nother.zero_()\nreturn s.softmax(-1) @ v",
    "a fill before the usual scale": "return ((q @ k.mT).masked_fill(~holes, -1e9) / 8).softmax(-1) @ v",
    "a helper in a file that also uses SDPA": """
        def by_hand(q, k, v):
            return (q @ k.mT).softmax(-1) @ v
        if hasattr(F, "flash"):
            fused = F.scaled_dot_product_attention
        ---
        return by_hand(q, k, v)
    """,
    "one expression": "return self.out(torch.softmax(q @ k.mT / math.sqrt(q.size(-1)), dim=-1) @ v)",
    "no scale": "return torch.matmul(F.softmax(torch.matmul(q, k.transpose(2, 3)), dim=3), v)",
    "methods": "return q.matmul(k.permute(0, 1, 3, 2)).div(np.sqrt(8)).softmax(-1).matmul(v)",
    "keys turned earlier and a positive axis": "turned = k.transpose(2, 3)\nreturn (q @ turned).softmax(dim=3) @ v",
    "scaled by a layer's width": "return (q @ k.mT / self.proj.in_features**0.5).softmax(-1) @ v",
    "partial softmax": """
        from functools import partial
        ---
        self.weigh = partial(F.softmax, dim=-1)
        return self.weigh(q @ k.mT) @ v
    """,
    "a comparison as bias": "return (q @ k.mT + (bias > 0)).softmax(-1) @ v",
    "a wider bias added in place": """
        s = q @ k.mT
        s += bias.double()
        return s.softmax(-1) @ v
    """,
    "scale passed in": """
        def attend(q, k, v, scale):
            return (q @ k.mT * scale).softmax(-1) @ v
        ---
        return attend(q, k, v, q.size(-1) ** -0.5)
    """,
    "dropout or identity": """
        self.maybe = nn.Dropout(0.5) if self.rate > 1 else nn.Identity()
        return self.maybe((q @ k.mT).softmax(-1)) @ v
    """,
    "an f-string": 'return einsum(f"bhid,bhjd->bhij", q, k).softmax(-1) @ v',
    "linear": "key = k[0, 0]\nreturn F.linear(q, key).softmax(-1) @ v",
    "addmm": "return torch.addmm(bias[0], q[0, 0], k[0, 0].t(), alpha=0.5).softmax(-1) @ v[0, 0]",
    "a slice of the keys": "s = q @ k.mT\ns[..., 5:] = -math.inf\nreturn s.softmax(-1) @ v",
    "cast twice in a branch": """
        s = q @ k.mT
        if self.rate:
            s = s.to(q.dtype)
            s = s.type_as(k)
        return s.softmax(-1) @ v
    """,
    "sequence first": """
        s = einsum("bhid,bhjd->ijbh", q, k) + bias.permute(1, 2, 0)[:, :, None]
        s = s.masked_fill(~holes.permute(2, 3, 0, 1), torch.finfo(s.dtype).min)
        return einsum("ijbh,bhjd->ibhd", s.softmax(1), v)
    """,
    "keys in rows": "return (k @ q.mT).masked_fill(~keep.mT, -math.inf).softmax(-2).mT @ v",
    "one query, squeezed": """
        query, memory = q[:, 0, 0], k[:, 0]
        s = torch.bmm(memory, query.unsqueeze(2)).squeeze(2)
        s = s.masked_fill(~keep[:, 0, 0], -math.inf)
        return torch.bmm(s.softmax(1).unsqueeze(1), v[:, 0]).squeeze(1)
    """,
    "one query, with no axis": """
        s = einsum("bhd,bhjd->bhj", q[:, :, 0], k) + bias[:, 0]
        return einsum("bhj,bhjd->bhd", s.softmax(-1), v)
    """,
    "keys turned by a helper": """
        def turned(x):
            return x.permute(0, 1, 3, 2)
        ---
        return (q @ turned(k)).softmax(-1) @ v
    """,
    "two scales": "return (0.5 * (q @ k.mT) / 8**0.5).softmax(-1) @ v",
    "projected in line": "return (self.proj(q) @ self.proj(k).transpose(-1, -2)).softmax(-1) @ v",
    "keys turned earlier": """
        turned = k.transpose(-1, -2).contiguous()
        return self.attend(q @ turned * self.scale) @ v
    """,
    "learned temperature": """
        dots = q @ k.mT * self.temperature
        return dots.softmax(-1) @ v
    """,
    "tensor scale": """
        energy = torch.matmul(q, k.mT) / torch.sqrt(torch.tensor(k.size(-1), dtype=torch.float32))
        return torch.softmax(energy, -1) @ v
    """,
    "conditional scale": """
        w = q @ k.mT
        if self.rate > 0:
            w = w / math.sqrt(v.size(-1))
        w = nn.Softmax(dim=-1)(w)
        return w @ v
    """,
    "in place": """
        s = q @ k.mT
        s *= self.scale
        s += bias
        s.masked_fill_(~keep, float("-inf"))
        return s.softmax(-1) @ v
    """,
    "bias before scale": """
        s = (q @ k.mT + bias) * self.scale
        return s.softmax(-1) @ v
    """,
    "bias subtracted": "return (q @ k.mT * self.scale - bias.abs()).softmax(-1) @ v",
    "mask times a large number": "return (q @ k.mT + (1 - keep.to(q.dtype)) * -1e9).softmax(-1) @ v",
    "integer mask": """
        penalty = (1 - keep.long()) * -(10**9)
        s = q @ k.mT * self.scale + penalty
        return s.float().softmax(-1).type_as(v) @ v
    """,
    "finite fill and a row with no key": """
        scores = q @ k.transpose(-2, -1) / math.sqrt(8)
        scores = scores.masked_fill(holes == 0, torch.finfo(scores.dtype).min)
        return self.drop(scores.softmax(dim=-1)) @ v
    """,
    "optional finite fill": """
        scores = q @ k.transpose(-2, -1) / math.sqrt(8)
        if holes is not None:
            # one mask for all heads
            holes = holes.expand(-1, 3, -1, -1)
            lowest = -torch.finfo(scores.dtype).max
            scores.masked_fill_(~holes, lowest)  # padding
        weights = F.softmax(scores, dim=-1)
        return (weights @ v) + q[..., :4] * 0
    """,
    "fill by a helper": """
        def lowest(t):
            return -torch.finfo(t.dtype).max
        ---
        dots = einsum("b h i d, b h j d -> b h i j", q, k) * self.scale
        value = lowest(dots)
        dots = dots + bias
        dots = dots.masked_fill(~holes, value)
        del holes
        return einsum("b h i j, b h j d -> b h i d", dots.softmax(dim=-1), v)
    """,
    "two optional masks": """
        s = q @ k.mT * self.scale
        if bias is not None:
            s = s + bias
        if keep is not None:
            s = s.masked_fill(keep.logical_not(), -math.inf)
        return s.softmax(-1) @ v
    """,
    "causal and padding": """
        i, j = q.size(-2), k.size(-2)
        s = q @ k.mT * self.scale
        s = s.masked_fill(self.causal[:, :, :i, :j] == 0, -torch.inf)
        if keep is not None: s = s.masked_fill(~keep, -torch.inf)
        return s.softmax(-1) @ v
    """,
    "causal from the scores' shape": """
        s = q @ k.mT * self.scale
        i, j = s.shape[-2:]
        future = torch.ones(i, j, dtype=torch.bool, device=s.device).triu(1)
        s = s.masked_fill(future, torch.finfo(s.dtype).min)
        return s.softmax(-1) @ v
    """,
    "causal like the scores": """
        s = q @ k.mT * self.scale
        s = s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(1), float("-inf"))
        return s.softmax(-1) @ v
    """,
    "where": """
        s = torch.matmul(q, k.transpose(-1, -2))
        lowest = torch.full([], torch.finfo(s.dtype).min, dtype=s.dtype, device=s.device)
        s = torch.where(holes, s, lowest)
        return torch.matmul(F.softmax(s, dim=-1).type(v.dtype), v)
    """,
    "either kind of mask": """
        s = q @ k.mT * self.scale
        if keep.dtype == torch.bool:
            s = s.masked_fill(~keep, float("-inf"))
        else:
            s = s + keep
        return s.softmax(-1) @ v
    """,
    "maximum subtracted": """
        sim = q @ k.mT * self.scale
        sim = sim - sim.amax(dim=-1, keepdim=True).detach()
        return sim.softmax(-1) @ v
    """,
    "functional dropout": """
        p = F.softmax(q @ k.mT * self.scale, dim=-1, dtype=torch.float32).to(q.dtype)
        p = F.dropout(p, self.rate, self.training)
        return p @ v
    """,
    "optional dropout": """
        p = self.attend(q @ k.mT * self.scale)
        if self.drop is not None:
            p = self.drop(p)
        return p @ v
    """,
    "softmax and dropout in one layer": "return self.stack(q @ k.mT * self.scale) @ v",
    "heads last": """
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        energy = torch.einsum("nqhd,nkhd->nhqk", [q, k])
        energy = energy.masked_fill(keep == 0, float("-inf"))
        attention = torch.softmax(energy / 8 ** (1 / 2), dim=3)
        return torch.einsum("nhql,nlhd->nqhd", [attention, v]).reshape(2, 5, 12)
    """,
    "time first": """
        q, k, v = (t.permute(2, 0, 1, 3) for t in (q, k, v))
        score = torch.einsum("ibnd,jbnd->ijbn", q, k).mul_(self.scale)
        return torch.einsum("ijbn,jbnd->ibnd", F.softmax(score, dim=1), v)
    """,
    "ellipsis": """
        s = einsum("... i d, ... j d -> ... i j", q, k)
        return einsum("... i j, ... j d -> ... i d", s.softmax(-1), v)
    """,
    "einops": """
        s = einops.einsum(q, k, "batch head row dim, batch head col dim -> batch head row col")
        return einops.einsum(v, s.softmax(-1), "batch head col dim, batch head row col -> batch row head dim")
    """,
    "one key head": """
        k, v = k[:, 0], v[:, 0]
        s = einsum("b h i d, b j d -> b h i j", q, k) * self.scale
        return einsum("b h i j, b j d -> b h i d", s.softmax(-1), v)
    """,
    "grouped heads": """
        k, v = (t[:, :1].repeat_interleave(3, dim=1) for t in (k, v))
        return (q @ k.mT * self.scale).softmax(-1) @ v
    """,
    "channels first": """
        q, k, v = (t.flatten(0, 1).mT for t in (q, k, v))
        energy = torch.bmm(q.permute(0, 2, 1), k)
        attention = self.attend(energy)
        return torch.bmm(v, attention.permute(0, 2, 1)).view(2, 3, 4, 5)
    """,
    "keys on the left": """
        s = k @ q.mT * self.scale
        return (v.mT @ s.softmax(dim=-2)).view(6, 20)
    """,
    "result is viewed": """
        out = (q @ k.mT).softmax(-1) @ v
        return out.view(6, 5, 4)
    """,
    "baddbmm with a bias": """
        q, k, v = (t.reshape(6, -1, t.size(-1)) for t in (q, k, v))
        s = bias.repeat(2, 1, 1).baddbmm(batch1=q, batch2=k.transpose(1, 2), alpha=self.scale)
        if s.size() != (6, 5, 7):
            raise ValueError(f"wrong size {s.size()}")
        return torch.bmm(F.softmax(s, dim=2), v)
    """,
    "reshaped for the mask": """
        s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
        s = s.view(2, 3, 5, 7).masked_fill(~holes, -1e9).view(6, 5, 7)
        return torch.bmm(F.softmax(s, dim=-1), v.flatten(0, 1))
    """,
    "reshaped for an optional mask": """
        batch, heads = q.shape[:2]
        merged = (batch * heads, -1, 8)
        s = torch.bmm(q.reshape(*merged), k.reshape(merged).transpose(1, 2))
        if bias is not None:
            s = s.view(batch, heads, 5, 7) + bias
            s = s.view(batch * heads, 5, 7)
        return torch.bmm(F.softmax(s, dim=-1), v.flatten(0, 1))
    """,
    "an indexed fill of one key": """
        s = einsum("bhid,bhjd->bhij", q, k)
        s[:, :, :, 2] = -math.inf
        return s.softmax(-1) @ v
    """,
    "a result that is changed in place": """
        out = ((q @ k.mT).softmax(-1) @ k).transpose(1, 2).flatten(2)
        out *= 1e-3
        return out
    """,
    "softmax in each arm": """
        s = q @ k.mT
        if self.rate > 1:
            p = self.attend(s + bias)
        else:
            p = F.softmax(s.float(), dim=-1).type_as(s)
        return p @ v
    """,
    "deletions": """
        s = q @ k.mT
        del q, k
        p = s.softmax(-1)
        del s
        out = p @ v  # the result
        del p, v
        return out
    """,
    "semicolons": "s = q @ k.mT; s = s * self.scale; p = s.softmax(-1); return p @ v  # all at once",
    "comments inside": """
        s = torch.matmul(
            q,  # queries
            k.transpose(-1, -2),  # keys
        )  # scores
        p = s.softmax(-1)
        return torch.matmul(
            p,  # weights
            v,
        )
    """,
    "the name is reused": """
        q = q @ k.mT
        q = q.softmax(-1)
        return q @ v
    """,
    "in a loop": """
        heads = []
        for h in range(3):
            s = q[:, h] @ k[:, h].transpose(1, 2)
            s = s.masked_fill(~holes[:, 0], torch.finfo(s.dtype).min)
            heads.append(s.softmax(-1) @ v[:, h])
        return torch.stack(heads)
    """,
    "upcast that autocast undoes": """
        s = q.float() @ k.float().mT * self.scale
        return self.out(s.softmax(-1).to(v.dtype) @ v)
    """,
}

# SDPA would need a mask as large as the scores, or cannot be shown to keep the meaning: only the fp32 fix is offered.
INEXPRESSIBLE = {
    "indexed fills": """
        s = q @ k.mT
        s[..., 5:] = -math.inf
        s[~keep.expand(2, 3, 5, 7)] = float("-inf")
        return s.softmax(-1) @ v
    """,
    "an indexed fill, with queries that the batch shares": """
        latents = q[:1]
        s = latents @ k.mT
        s[0, :, :, 3:] = -math.inf
        return s.softmax(-1) @ v
    """,
    "reshaped for the mask, to a size that may fit only then": """
        s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
        if bias is not None:
            s = (s.view(2, 3, 5, 7) + bias).view(6, 5, 7)
        return torch.bmm(F.softmax(s, dim=-1), v.flatten(0, 1))
    """,
    "shifted windows": """
        q = q.reshape(2, 3, 5, 8) * self.scale
        attn = q @ k.transpose(-2, -1)
        attn = attn + bias.unsqueeze(0)
        if keep is not None:
            shift = torch.zeros_like(keep[:, 0], dtype=q.dtype).masked_fill(~keep[:, 0], -100.0)
            attn = attn.view(1, 2, 3, 5, 7) + shift.unsqueeze(1).unsqueeze(0)
            attn = attn.view(-1, 3, 5, 7)
            attn = self.attend(attn)
        else:
            attn = self.attend(attn)
        return self.drop(attn) @ v
    """,
    "bound by a walrus": "weights = (s := q @ k.mT).softmax(-1)\nreturn weights @ v",
    "bound by a walrus, and read later": "(s := q @ k.mT)\nreturn s.softmax(-1) @ v",
    "a fill that a tiny scale undoes": "return ((q @ k.mT).masked_fill(~keep, -1e9) * 1e-9).softmax(-1) @ v",
    "a fill that a negative scale turns": "return ((q @ k.mT).masked_fill(~keep, -1e9) / -8).softmax(-1) @ v",
    "a fill before a learned scale": "return ((q @ k.mT).masked_fill(~keep, -1e9) * self.temperature).softmax(-1) @ v",
    "the stand-in for SDPA": """
        def by_hand(q, k, v):
            return (q @ k.mT).softmax(-1) @ v
        if hasattr(F, "flash"):
            attention = F.scaled_dot_product_attention
        else:
            attention = by_hand
        ---
        return attention(q, k, v)
    """,
    "put in the place of SDPA": """
        def by_hand(q, k, v):
            return (q @ k.mT).softmax(-1) @ v
        def patch():
            F.scaled_dot_product_attention = by_hand
        ---
        return by_hand(q, k, v)
    """,
    "a dot product after a weight": """
        w = ((q @ self.proj.weight) * k[:, :, :5]).sum(-1).softmax(-1)
        return w.unsqueeze(-1) * v[:, :, :5]
    """,
    "q changed through a view": "s = q @ k.mT\nfirst = q.detach()[0]\nfirst.zero_()\nreturn s.softmax(-1) @ v * 1",
    "values in float64": "return ((q @ k.mT).softmax(-1).to(torch.float64) @ v.double()).to(v.dtype)",
    "exponentiated with no shift": "e = torch.exp(q @ k.mT * 1e-5)\nreturn e / e.sum(-1, keepdim=True) @ v",
    "vecdot": "return torch.linalg.vecdot(q[..., None, :], k[:, :, None]).softmax(-1) @ v",
    "a mean of products": "return (q.unsqueeze(-2) * k.unsqueeze(-3)).mean(-1).softmax(-1) @ v",
    "a dot product whose weights are returned": "return (q * k[:, :, :5]).sum(-1).softmax(-1)",
    "bilinear": "return einsum('bhid,de,bhje->bhij', q, self.proj.weight, k).softmax(-1) @ v",
    "a bias that adds an axis": """
        s = torch.mm(q[0, 0], k[0, 0].t()) + bias.view(3, 5, 7)
        return s.softmax(-1) @ v[0, 0]
    """,
    "values that may be None": """
        v = v if self.rate > 1 else None
        weights = (q @ k.mT).softmax(-1)
        if v is not None:
            return weights @ v
        return weights
    """,
    "multiplied and summed": "return (q[..., None, :] * k[:, :, None]).sum(-1).softmax(-1) @ v",
    "the scores' own lowest value as bias": """
        s = q @ k.mT
        s = s + (1 - keep.to(s.dtype)) * torch.finfo(s.dtype).min
        return s.softmax(-1) @ v
    """,
    "log-sum-exp is kept": """
        s = q @ k.mT
        self.normaliser = torch.logsumexp(s, dim=-1)
        return s.softmax(-1) @ v
    """,
    "weights returned": """
        p = (q @ k.mT * self.scale).softmax(-1)
        return p @ v, p
    """,
    "weights stored": """
        self.last = p = (q @ k.mT * self.scale).softmax(-1)
        return p @ v
    """,
    "weights only": "return (q @ k.mT).flatten(2).softmax(-1)",
    "weights used twice": """
        p = (q @ k.mT).softmax(-1)
        return p @ v + (p @ v.flip(-1))
    """,
    "weights seen by a closure": """
        def entropy():
            return p.square().sum(-1)
        p = (q @ k.mT).softmax(-1)
        return p @ v, entropy()
    """,
    "head mask": """
        p = (q @ k.mT).softmax(-1)
        p = p * self.temperature
        return p @ v
    """,
    "masked after the softmax": "return (q @ k.mT).softmax(-1).masked_fill(~keep, 0.0) @ v",
    "factor for each pair": "return (q @ k.mT * bias.abs()).softmax(-1) @ v",
    "over the queries": "return (q @ k.mT).softmax(dim=2) @ v",
    "over the heads": "return (q @ k.mT).softmax(dim=1) @ v",
    "mild fill": "return (q @ k.mT).masked_fill(~keep, -1e4).softmax(-1) @ v",
    "zero fill": "return (q @ k.mT).masked_fill(~keep, 0).softmax(-1) @ v",
    "mask of one axis": "return (q @ k.mT).masked_fill(torch.arange(7) > 4, -math.inf).softmax(-1) @ v",
    "bias that may be a number": """
        extra = 0
        if self.rate > 1:
            extra = bias
        return (q @ k.mT + extra).softmax(-1) @ v
    """,
    "bias that defaults to a number": """
        def attend(q, k, v, extra=0):
            return (q @ k.mT + extra).float().softmax(-1).type_as(v) @ v
        ---
        return attend(q, k, v)
    """,
    "a method gives 0 for no bias": """
        def bias_of(layer, bias):
            return bias if layer.rate > 1 else 0
        ---
        return (q @ k.mT + bias_of(self, bias)).softmax(-1) @ v
    """,
    "bias looked up with a default": "return (q @ k.mT + getattr(self, 'prior', 0)).softmax(-1) @ v",
    "scores appended": """
        parts = []
        for start in (0, 4):
            parts.append(q @ k[:, :, start : start + 4].mT)
        return torch.cat(parts, -1).softmax(-1) @ v
    """,
    "only the top scores": """
        top, _ = (q @ k.mT).topk(7)
        return top.softmax(-1) @ v
    """,
    "a squared distance": """
        distance = k.square().sum(-1)[:, :, None] - 2 * (q @ k.mT)
        return F.softmin(distance, dim=-1) @ v
    """,
    "filled through data": """
        s = q @ k.mT
        s.data.masked_fill_(~keep, -math.inf)
        return s.softmax(-1) @ v
    """,
    "sink": """
        s = torch.cat([q @ k.mT, bias[None, ..., :1].expand(2, -1, -1, -1)], dim=-1)
        return s.softmax(-1)[..., :-1] @ v
    """,
    "keys change": """
        s = q @ k.mT
        k = k.flip(-2)
        return s.softmax(-1) @ v + k[..., :5, :4] / 1000
    """,
    "top k": """
        s = q @ k.mT
        s = s.masked_fill(s < s.topk(3, dim=-1).values[..., -1:], float("-inf"))
        return s.softmax(-1) @ v
    """,
    "an index that reads the scores": """
        s = q @ k.mT
        s[s < s.mean(-1, keepdim=True)] = float("-inf")
        return s.softmax(-1) @ v
    """,
    "masks in two layouts": """
        s = (q @ k.mT + bias).mT + bias.mT
        return s.softmax(-2).mT @ v
    """,
    "contracted by tensordot": "return torch.tensordot(q, k[0, 0], dims=([3], [1])).softmax(-1) @ v",
    "contracted by inner": "return torch.inner(q, k[0, 0]).softmax(-1) @ v",
    "scores read back from self": """
        self.scores = q @ k.mT
        return self.scores.softmax(-1) @ v
    """,
    "the maximum is unpacked": """
        s = q @ k.mT
        top, _ = s.max(-1, keepdim=True)
        e = (s - top).exp()
        return (e / e.sum(-1, keepdim=True)) @ v
    """,
    "normalised in logarithms": """
        s = q @ k.mT
        return (s - s.logsumexp(-1, keepdim=True)).exp() @ v
    """,
    "talking heads": """
        s = q @ k.mT
        return self.mix(s).softmax(-1) @ v
    """,
    "talking heads written out": """
        s = q @ k.mT
        s = einsum("bhij,hg->bgij", s, self.gate[:3, :3])
        return s.softmax(-1) @ v
    """,
    "reshaped for good": "return (q @ k.mT).view(2, 3, 7, 5).softmax(-1).view(2, 3, 5, 7) @ v",
    "another axis in each arm": """
        s = q @ k.mT
        if self.rate > 1:
            p = s.softmax(-1)
        else:
            p = s.softmax(-2)
        return p @ v
    """,
    "product in each arm": """
        if self.rate > 1:
            s = (q * self.scale) @ k.mT
        else:
            s = (q @ k.mT) * self.scale
        return s.softmax(-1) @ v
    """,
    "two products": """
        content = einsum("bhid,bhjd->bhij", q, k)
        position = einsum("bhid,bhjd->bhij", q.flip(-1), k)
        return ((content + position) * self.scale).softmax(-1) @ v
    """,
    "dtype kept in a variable": """
        s = q @ k.mT
        dtype = s.dtype
        del q, k
        return s.float().softmax(-1).to(dtype)
    """,
    "nothing left to take the dtype from": """
        q = q @ k.mT
        del k
        return q.softmax(-1)
    """,
    "cast before the softmax": """
        s = (q @ k.mT * self.scale).to(q.dtype)
        p = s.softmax(-1)
        return p @ v, p
    """,
    "product in a helper": """
        def similarity(a, b):
            return a @ b.transpose(-1, -2) / a.size(-1) ** 0.5
        ---
        return self.out(similarity(q, k).softmax(-1) @ v)
    """,
    "product in a shared helper": """
        def times(a, b):
            return torch.matmul(a, b)
        ---
        s = times(q, k.mT)
        return times(s.softmax(-1), v)
    """,
    "projections in a private helper": """
        def _scores(layer, a, b):
            a = F.linear(a, layer.proj.weight)
            return a @ b.mT
        ---
        return _scores(self, q, k).softmax(-1) @ v
    """,
    "softmax in a helper": """
        def masked(x, keep):
            return F.softmax(x.masked_fill(~keep, float("-inf")), dim=-1)
        ---
        return self.drop(masked(q @ k.mT, keep)) @ v
    """,
    "values in a helper": """
        def blend(scores, values):
            return scores.softmax(-1) @ values
        ---
        s = q @ k.mT
        return blend(s, v)
    """,
    "a softmax in each arm of a method": """
        class Blend(nn.Module):
            def weigh(self, scores, values, keep):
                if keep is None:
                    self.weights = scores.softmax(-1)
                else:
                    self.weights = scores.masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1)
                return self.weights @ values

            def forward(self, q, k, v, keep):
                return self.weigh(q @ k.mT, v, keep)
        ---
        return Blend()(q, k, v, keep)
    """,
    "bias from a helper": """
        def shifted(x, by):
            return x + by
        ---
        return shifted(q @ k.mT, bias).softmax(-1) @ v
    """,
    "softmax by hand": """
        def normalised(x):
            e = torch.exp(x - x.max(dim=-1, keepdim=True).values)
            return e / e.sum(-1, keepdim=True)
        ---
        return normalised(q @ k.mT) @ v
    """,
    "a helper that caps after the shift": """
        def cap(s):
            return s.clamp(max=30)
        ---
        s = q @ k.mT
        return cap(s - s.amax(-1, keepdim=True)).softmax(-1) @ v
    """,
    "a helper that may cap": """
        def cap(s, limit=None):
            if limit is None:
                return s
            return (s / limit).tanh() * limit
        ---
        return cap(q @ k.mT).softmax(-1) @ v
    """,
    "a method called on its class": """
        class Sparsity:
            def thin(self, s, step):
                return s / step
        ---
        s = Sparsity.thin(self, q @ k.mT, 2)
        return s.softmax(-1) @ v
    """,
    "a helper that upcasts for its softmax": """
        def weigh(s, value):
            return s.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        ---
        return weigh(q @ k.mT, v)
    """,
    "a helper that casts back to the scores": """
        def weigh(s):
            return s.float().softmax(-1).type_as(s)
        ---
        return weigh(q @ k.mT) @ v
    """,
    "log softmax": "return F.log_softmax(q @ k.mT * self.scale, dim=-1).exp()",
}

# A warning, but neither rewrite.
UNFIXABLE = {
    "an operand bound in the same statement": "return (p := self.proj(q)).sum() + (p @ k.mT).softmax(-1) @ v",
    "a variant of the softmax": """
        def quiet_softmax(s):
            e = (s - s.amax(-1, keepdim=True).clamp(min=0)).exp()
            return e / (1 + e.sum(-1, keepdim=True))
        ---
        return quiet_softmax(q @ k.mT) @ v
    """,
    "a linear's bias that may be None": "key, shift = k[0, 0], None\nreturn F.linear(q, key, shift).softmax(-1) @ v",
    "exponentiated in place": """
        s = q @ k.mT
        s = s - s.logsumexp(-1, keepdim=True)
        s.exp_()
        return s @ v
    """,
    "talking heads in one statement": "return self.mix(q @ k.mT).softmax(-1) @ v",
    "adjusted out of sight": """
        s = q @ k.mT
        s = self.sparsity.apply_to(s)
        return s.softmax(-1) @ v
    """,
    "softmax as one choice": """
        self.weigh = nn.Softmax(-1) if self.rate else nn.ReLU()
        return self.weigh(q @ k.mT) @ v
    """,
    "scores returned in a tuple": """
        def _score(query, key):
            return query @ key.mT, None
        ---
        s, _ = _score(q, k)
        return s.softmax(-1) @ v
    """,
    "scores in a list": """
        parts = [q @ part.mT for part in k.split(4, -2)]
        return torch.cat(parts, -1).softmax(-1) @ v
    """,
    "scores in a tuple that is passed on": """
        s = q @ k.mT
        kept = (s, v)
        self.recorder(kept)
        return s.softmax(-1) @ v
    """,
    "scores passed on": """
        s = q @ k.mT
        self.recorder(s)
        return s.softmax(-1) @ v
    """,
    "added into the bias": """
        bias += q[0] @ k[0].mT
        return bias.softmax(-1) @ v
    """,
}

LOOK_ALIKES = {
    "float64": "return (q.double() @ k.to(torch.float64).mT).softmax(-1).to(v.dtype) @ v",
    "similarities that weigh nothing": "e = torch.exp(q @ k.mT)\nreturn e / e.sum(-1, keepdim=True)",
    "a kernel": "return torch.exp(-(q @ k.mT).abs()) / 2",
    "a variant of the softmax that caps first": """
        def capped_softmax(s):
            e = s.clamp(max=5).exp()
            return e / (1 + e.sum(-1, keepdim=True))
        ---
        return capped_softmax(q @ k.mT) @ v
    """,
    "a walrus that is overwritten": "(s := q @ k.mT)\ns = self.proj(q)\nreturn s.softmax(-1)",
    "router": "return (q @ self.gate).softmax(-1)",
    "router through a transpose": "return torch.matmul(q, self.proj.weight.t()).softmax(-1)",
    "a tied head": "return (q @ self.decoder.embedding.weight.T).softmax(-1)",
    "a functional head": "return F.linear(q, self.gate.T).softmax(-1) @ v[..., :6, :]",
    "a graph's neighbours": "return (keep.to(k.dtype) @ self.proj(k)).softmax(-1)",
    "normed by a function": """
        def rms(x):
            return x * x.float().square().mean(-1, keepdim=True).rsqrt().to(x.dtype)
        ---
        return (rms(q) @ rms(k).mT).softmax(-1) @ v
    """,
    "class scores": "return self.proj(q).softmax(-1)",
    "linear attention": "return q.softmax(-1) @ (k.softmax(-2).mT @ v)",
    "classifier after attention": """
        pooled = self.proj(q).softmax(-1)[..., :7] @ v
        return self.out(pooled).softmax(-1)
    """,
    "additive attention": "return self.proj(torch.tanh(q[..., None, :] + k[:, :, None])).softmax(-2)",
    "cosine": "return (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * 10).softmax(-1) @ v",
    "cosine through map": """
        def unit(t):
            return F.normalize(t, dim=-1)
        ---
        q, k = map(unit, (q, k))
        return (q @ k.mT).softmax(-1) @ v
    """,
    "cosine by hand": """
        q = q / q.norm(dim=-1, keepdim=True)
        k = k / k.norm(dim=-1, keepdim=True)
        return (q @ k.mT).softmax(-1) @ v
    """,
    "learned norms": "return (self.norm(q) @ self.norm(k).mT).softmax(-1) @ v",
    "learned norms in the caller": """
        def eager(query, key, value):
            return (query @ key.mT).softmax(-1) @ value
        ---
        q, k = self.norm(q), self.norm(k)
        attend: object = eager if self.rate else F.scaled_dot_product_attention
        return attend(q, k, v)
    """,
    "clamped operands": "return (q.clamp(-4, 4) @ k.clamp(min=-4, max=4).mT).softmax(-1) @ v",
    "masked sum": "return (q[..., :7] * keep).sum(1).softmax(-1) @ v[:, 0]",
    "sum with a learned vector": "return (k * self.weight).sum(-1).softmax(-1).unsqueeze(-1) * v",
    "soft cap": "return (torch.tanh(q @ k.mT / 30) * 30).softmax(-1) @ v",
    "soft cap in a helper": """
        def cap(s, limit):
            return torch.tanh(s / limit) * limit
        ---
        return cap(q @ k.mT, 30).softmax(-1) @ v
    """,
    "a product of masks": """
        row_mask, key_mask = q[..., :1], k[..., :1]
        return (bias + (1 - row_mask @ key_mask.mT) * -1e4).softmax(-1) @ v
    """,
    "guarded": """
        with torch.autocast(q.device.type, enabled=False):
            s = q.float() @ k.float().mT
        return s.softmax(-1).to(v.dtype) @ v
    """,
    "overwritten": """
        s = q @ k.mT
        s = self.proj(q)
        return s.softmax(-1)
    """,
    "only its shape": "return torch.ones((q @ k.mT).shape).softmax(-1)",
    "numpy": """
        from scipy.special import softmax
        return softmax(np.matmul(q.numpy(), k.numpy().T))
    """,
}
