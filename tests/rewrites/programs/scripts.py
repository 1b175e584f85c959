"""The grammar of scripts that build `Model`, choose fp16 in some way, run or train it, and use what comes out."""

SET_UP = {
    "Device": ["cpu", "cpu", "cuda"],
    "device_cpu": ['device = "cpu"', 'device = torch.device("cpu")', "$whichever"],
    "device_cuda": ['device = "cuda"', 'device = torch.device("cuda:0")', "$whichever"],
    "whichever": ['device = torch.device("cuda" if torch.cuda.is_available() else "cpu")'],
    "move_cpu": ["", "", ".to(device)"],
    "move_cuda": [".cuda()", ".to(device)"],
    "half": [
        *[".half()"] * 5,
        ".to(torch.float16)",
        ".to(dtype=torch.half)",
        ".type(torch.float16)",
        ".to(device, torch.float16)",
        ".to(device=device, dtype=torch.float16)",
    ],
    "batch": ["torch.randn(2, 5, 12)$Move"],
    # Each makes `model` and `x`.
    "cast": [
        """
        @top from torch.utils.data import DataLoader, TensorDataset
        model = Model()$Move$half
        loader = DataLoader(TensorDataset(torch.randn(2, 5, 12){{|.half()}}), batch_size=2)
        (x,) = next(iter(loader))
        x = x$Move.half()
        """,
        """
        embed = nn.Embedding(7, 12)$Move.half()
        model = Model()$Move.half()
        x = embed(torch.randint(7, (2, 5))$Move).detach()
        """,
        "model, x = Model()$Move.half(), $batch.half()",
        "model = Model()$Move\nmodel.apply(lambda layer: layer.half())\nx = $batch.half()",
        """
        model = Model()$Move.half()
        for layer in model.modules():
            if isinstance(layer, (nn.LayerNorm, nn.BatchNorm1d)):
                layer.float()
        x = $batch.half()
        """,
        """
        model = Model()$Move
        x = $batch
        if {{torch.cuda.is_available()|str(device) != "mps"}}:
            model, x = model.half(), x.half()
        """,
        *["model = Model()$Move$half\nx = $batch$half"] * 4,
        "model = Model()$Move\nmodel$half\nx = $batch\nx = x$half",
        "model = Model()$Move\nmodel = model$half\nx = torch.randn(2, 5, 12, dtype=torch.float16, device=device)",
        "model = Model()$half$Move\nx = $batch.{{to(next(model.parameters()).dtype)|type_as(model.head.weight)}}",
        "$dtype\nmodel = Model().to({{device, dtype|device=device, dtype=dtype}})\nx = $batch.to(dtype)",
        "$dtype\nmodel = Model()$Move.to(dtype)\nx = torch.randn(2, 5, 12, device=device, dtype=dtype)",
        "$flag\nmodel = Model()$Move\nx = $batch\nif args.fp16:\n    model.half()\n    x = x.half()",
        "$flag\nmodel = Model()$Move\nmodel = model.half() if args.fp16 else model\nx = $batch\n$cast_if",
        "torch.set_default_dtype(torch.float16)\nmodel = Model()$Move\nx = $batch",
        "model = Model()$Move.half()\nx = torch.from_numpy(np.ones((2, 5, 12), dtype=np.float16).cumsum(2) / 9)$Move",
        "model = Model().half()$Move\nx = torch.randn(2, 5, 12).type(torch.HalfTensor)$Move",
        "model = Model()$Move\nfor p in model.parameters():\n    p.data = p.data.half()\nx = $batch.half()",
        """
        @top def load_model(device):
        @top     model = Model()$Move
        @top     return model$half
        model = load_model(device)
        x = $batch$half
        """,
        """
        @top def to_half(value):
        @top     return value.half()
        model = to_half(Model()$Move)
        x = to_half($batch)
        """,
        """
        torch.save(Model(){{|.half()}}.state_dict(), "start.pt")
        model = Model()$Move.half()
        model.load_state_dict(torch.load("start.pt"){{||, assign=True}})
        x = $batch.half()
        """,
        """
        torch.save(torch.randn(2, 5, 12).half(), "batch.pt")
        model = Model()$Move.half()
        x = torch.load("batch.pt")$Move
        """,
        "model = Model()$Move.half()\ndata = dict(x=$batch)\ndata = {k: v.half() for k, v in data.items()}\n$take",
    ],
    "take": ['x = data["x"]'],
    "cast_if": ["x = x.half() if args.fp16 else x.float()"],
    "dtype": [
        "dtype = torch.float16",
        "$flag\ndtype = torch.float16 if args.fp16 else torch.float32",
        'dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}["fp16"]',
        'dtype = getattr(torch, "float16")',
        """
        @top from dataclasses import dataclass
        @top @dataclass
        @top class Config:
        @top     dtype: torch.dtype = torch.float16
        dtype = Config().dtype
        """,
    ],
    "flag": [
        """
        @top import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument({{"--fp16", action="store_true"|"--fp16", nargs="?", type=int, const=1, default=0}})
        args = parser.parse_args()
        """,
    ],
    "plain": ["model = Model()$Move\nx = $batch"],
    "autocast_cpu": [
        'torch.autocast("cpu", dtype=torch.float16)',
        'torch.amp.autocast(device_type="cpu", dtype=torch.half)',
        "torch.autocast(x.device.type, torch.float16)",
    ],
    "autocast_cuda": [
        'torch.autocast("cuda")',
        "torch.cuda.amp.autocast({{|enabled=True}})",
        'torch.autocast(device_type="cuda", dtype=torch.float16)',
    ],
    "scaler_cpu": ['torch.amp.GradScaler("cpu")'],
    "scaler_cuda": ["torch.cuda.amp.GradScaler()", 'torch.amp.GradScaler("cuda")'],
    "mask": ["mask = torch.tensor([[True, True, True, True, True], [True, True, True, False, False]])$Move"],
}

RUNNING = {
    "script": [
        *["$cast\n$mask\n$before_use?\n$infer\n$use*"] * 4,
        "$cast\n$mask\n$infer\n{{$model_use|print(F.linear(out, model.head.weight))}}",
        "$cast\n$mask\nwith $Autocast:\n    out = model(x, mask)\n$use?",
        *["$cast\n$mask\n$optimizer\n$train\n$model_use?"] * 4,
        "$plain\n$mask\nwith $Autocast:\n    out = model(x, mask)\n$use*",
        "$plain\n$mask\nwith torch.no_grad(), $Autocast:\n    out = model(x, mask)\n    $use?",
        *["$plain\n$mask\n$optimizer\n$train_mixed\n$model_use?"] * 3,
        *["$plain\n$mask\n$optimizer\n$train_scaled\n$model_use?"] * 2,
        "$owner",
    ],
    "owner": [
        """
        @top class Engine:
        @top     def __init__(self, device, half=True):
        @top         self.device, self.half = device, half
        @top         self.model = Model()$Move
        @top         if half:
        @top             self.model.half()
        @top         self.optimizer = torch.optim.{{SGD|Adam}}(self.model.parameters(), lr=0.01)
        @top         self.history = torch.zeros(2, 5, 12, dtype=torch.half if half else torch.float)$Move
        @top     def run(self, x, mask):
        @top         x = x.to(self.device)
        @top         return self.model(x.half() if self.half else x, mask)
        @top     def step(self, x, mask):
        @top         out = self.run(x, mask)
        @top         {{pass|self.history.lerp_(out.detach(), 0.1)|self.history += out.detach()}}
        @top         out.mean().backward()
        @top         self.optimizer.step()
        $mask
        engine = Engine(device{{|, half=True|, False}})
        x = $batch
        {{engine.step(x, mask)|}}
        out, model = engine.run(x, mask), engine.model
        {{$use|$model_use|}}
        """,
        """
        $mask
        model = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 12), nn.{{Sigmoid|GELU}}())$Move$half
        x = $batch$half
        out = model(x)
        $use*
        """,
        """
        $mask
        teacher, model = Model()$Move.half().eval(), Model()$Move{{.half()|}}
        x = $batch
        $optimizer
        with torch.no_grad():
            wanted = teacher(x.half(), mask)
        loss = F.{{mse_loss|huber_loss}}(model(x.to(model.head.weight.dtype), mask), wanted{{|.float()}})
        loss.backward()
        optimizer.step()
        """,
    ],
    "infer": [
        """
        @top def run(model, x, mask):
        @top     hidden = model(x, mask)
        @top     return {{dict(hidden=hidden, size=2)|SimpleNamespace(hidden=hidden).__dict__}}
        @top from types import SimpleNamespace
        out = run(model, x, mask)["hidden"]
        """,
        "inputs = dict(x=x, mask=mask)\nout = model(**inputs)",
        "@top import functools\nforward = functools.partial(model, mask=mask)\nout = forward(x)",
        "out, *rest = [model(x, mask), None]",
        "outputs = dict()\nfor name, each in [('first', model)]:\n    outputs[name] = each(x, mask)\n$first",
        "features = []\nmodel.register_forward_hook(lambda *call: features.append(call[2]))\nmodel(x, mask)\n$hooked",
        "out = x\nfor _ in range(2):\n    out = torch.cat([out[:, 1:], model(out, mask)[:, -1:]], dim=1)",
        "out = model(x.float().half(), mask).float().half()",
        "out = model.forward(x, mask)",
        "try:\n    out = model(x, mask)\nexcept MemoryError:\n    out = x",
        "def batches():\n    yield model(x, mask)\nout = next(batches())",
        "step_once = lambda h: model(h, mask)\nout = step_once(x)",
        """
        @top class Predictor:
        @top     def __init__(self, model, mask):
        @top         self.model, self.mask = model.eval(), mask
        @top     def __call__(self, x):
        @top         self.last = self.model(x, self.mask)
        @top         return self.last
        predictor = Predictor(model, mask)
        predictor(x)
        out = predictor.last
        """,
        "x.requires_grad_()\nout = model(x, mask)\n(saliency,) = torch.autograd.grad(out.sum(), x)\n$saliency",
        "out = torch.empty_like(x)\nwith torch.no_grad():\n    out[{{:|torch.arange(2)}}] = model(x, mask)",
        "out = x.clone()\nwith torch.no_grad():\n    for _ in range(2):\n        out = out.lerp(model(out, mask), 0.5)",
        "out = model(x, mask)",
        "model.eval()\nwith torch.{{no_grad|inference_mode}}():\n    out = model(x, mask)",
        "out = model.eval()(x, mask=mask).detach()",
        "for _ in range(2):\n    out = model(x, mask)",
        "out = torch.cat([model(batch, mask) for batch in [x]])",
        "outputs = []\nfor batch in (x, x * 2):\n    outputs.append(model(batch, mask))\nout = torch.stack(outputs)[0]",
        """
        @top @torch.no_grad()
        @top def predict(model, x, mask):
        @top     return model(x, mask)
        out = predict(model, x, mask)
        """,
        "hidden = model(x, mask)\nout = model(hidden, mask)",
        "out = model(x, mask)\nout = model.head(out)",
    ],
    "first": ["out = {{outputs['first']|next(iter(outputs.values()))|outputs.get('first')}}"],
    "hooked": ["out = features{{[0]|.pop()}}"],
    "saliency": ["print(saliency.cpu().numpy().shape)", "print(torch.lerp(x, saliency, 0.1))", "print(saliency)"],
    "before_use": [
        "assert x.dtype == torch.float16",
        "assert next(model.parameters()).dtype == x.dtype",
        "print(x.shape, x.dtype)",
        "x = x + 0.1 * torch.randn_like(x)",
        "x[:, 0] = torch.zeros(12, dtype=torch.float16, device=device)",
        "x[mask] = torch.ones(8, 12, device=device).half()",
        "x = x @ torch.eye(12, device=device).half()",
        "print(torch.allclose(x, x.float().half()))",
        "seen = []\nmodel.head.register_forward_hook(lambda layer, given, made: seen.append(made.lerp(given[0], 0.5)))",
    ],
    "other": [
        "x",
        "x",
        "torch.ones(2, 5, 12, device=device).half()",
        "torch.zeros(2, 5, 12, dtype=torch.float16, device=device)",
        "torch.randn_like(x)",
        "torch.ones_like(out)",
        "out.float().half()",
    ],
    "use": [
        "out = out.{{softmax(-1)|sum(-1, keepdim=True).expand_as(x)|exp()|cumsum(1)|pow(2)}}\nprint(out.lerp(x, 0.5))",
        "print(torch.quantile(out.float(), 0.5), torch.histc(out.detach().float()))",
        "print(torch.{{mv(out[0], x[0, 0])|outer(out[0, 0], x[0, 0])|inner(out, x)|tensordot(out, x, 3)}})",
        "print(np.concatenate([out.detach().cpu(), x.detach().cpu()]).shape)",
        "print(torch.view_as_complex(out.detach().reshape(2, 5, 6, 2)).shape)",
        'out.detach().cpu().numpy().tofile("features.bin")',
        "print(out.shape, out.dtype)",
        "print(out.float().mean().item())",
        "print(out.argmax(-1).tolist())",
        "print(out.isnan().any())",
        "print((out - $other).abs().max())",
        "print(torch.{{allclose|isclose|equal}}(out, $other))",
        "torch.testing.assert_close(out.nan_to_num(), $other.nan_to_num(), atol=1e30, rtol=0)",
        "assert out.dtype {{== torch.float16|is torch.half|== x.dtype|in (torch.float16, torch.float32)}}",
        'if out.dtype != torch.float16:\n    raise TypeError("expected fp16")',
        "assert out.element_size() == 2",
        "print(out.detach().view(torch.int16).view(2, 5, 12))",
        "print(torch.lerp(out, $other, 0.5))",
        "print({{out @ $other.transpose(1, 2)|torch.bmm(out, $other.transpose(1, 2))}})",
        "print(torch.dot(out.flatten(), $other.flatten()))",
        "print(F.{{cosine_similarity|mse_loss|l1_loss}}(out, $other))",
        "print(torch.{{cat|stack}}([out, $other]).shape)",
        "print(torch.where(out > 0, out, $other))",
        "print(torch.{{complex|heaviside|maximum}}(out.detach(), $other.detach()))",
        "results = $other.detach().clone()\n$store",
        "results = $other.detach().clone()\n$store",
        "results = dict(logits=out)\nprint(torch.allclose(results['logits'], $other))",
        "@top def same(a, b):\n@top     return torch.allclose(a, b)\nprint(same(out, $other))",
        "print(out.detach().cpu().numpy().mean())",
        "print(out.detach().float().cpu().numpy().mean())",
        "print(np.{{asarray|array}}(out.detach().cpu()).shape)",
        "print(x.cpu().numpy().shape)",
        'np.save("features.npy", out.detach().cpu().numpy())',
        'torch.save({{out|dict(features=out, inputs=x)}}, "features.pt")',
        "probe = nn.Linear(12, 2)$Move.half()\nprint(probe(out))",
        "print(nn.LayerNorm(12)$Move.half()(out))",
        "print(out.detach().cpu().numpy().tobytes().hex())",
        "print(torch.{{cdist(out.float(), $other.float())|einsum('btc,bsc->bts', out, $other)}})",
        "print(torch.searchsorted(out.detach().sort().values, $other.detach()))",
        "kept = [out.detach()]\nfor each in kept:\n    print(each.isclose($other))",
        "@top import pickle\nprint(torch.allclose(pickle.loads(pickle.dumps(out.detach())), $other))",
        'assert str(out.dtype) == "torch.float16"',
        "assert out.detach().cpu().numpy().dtype == np.float16",
        "print({torch.float16: 1e-2, torch.float32: 1e-5}[out.dtype])",
        "print(F.conv1d(out, torch.ones(1, 5, 3, dtype=torch.half, device=device)))",
        "print(out.masked_fill(out < 0, torch.finfo(out.dtype).min).half())",
        "print(x.masked_fill(out < 0, torch.finfo(out.dtype).min))",
    ],
    "store": [
        "results[mask] = out[mask]",
        "results[0] = out[0]",
        "results += out",
        "results.{{copy_|add_|mul_}}(out)",
        "results.{{index_add_|index_copy_}}(0, torch.arange(2, device=device), out)",
        "results.scatter_(1, torch.zeros(2, 5, 12, dtype=torch.long, device=device), out)",
        "results.masked_scatter_(mask[..., None], out)",
        "results.lerp_(out, 0.1)",
        "torch.cumsum(out.detach(), 0, out=results)",
        "results[0].addmm_(out[0], torch.eye(12, dtype=results.dtype, device=device))",
    ],
    "model_use": [
        "@top import copy\nbest = copy.deepcopy(model.state_dict())\ntorch.save(best, 'best.pt')",
        "checkpoint = dict(step=1)\ncheckpoint['model'] = model.state_dict()\ntorch.save(obj=checkpoint, f='model.pt')",
        "torch.save(model.head.{{weight|state_dict()|weight.data}}, 'head.pt')",
        "torch.save(model.state_dict(), 'model.pt')\n$reload",
        "traced = torch.jit.trace(model.eval(), (x, mask), check_trace=False)\nprint(traced(x, mask).shape)",
        "weights = {name: p.detach().cpu().numpy() for name, p in model.named_parameters()}\n$savez",
        'with open("model.pt", "wb") as file:\n    torch.save(model.state_dict(), file)',
        'torch.save(model.{{half|cpu}}().state_dict(), "model.pt")',
        "torch.testing.assert_close(model.head.bias, model.head.bias.half(), equal_nan=True)",
        "with torch.no_grad():\n    model.head.weight.addmm_(x[0].T, x[0])",
        "model.head = nn.Linear(12, 12)$Move.half()\nprint(model(x, mask).shape)",
        'torch.save(model.state_dict(), "model.pt")',
        'state = {"model": model.state_dict(), "step": 1}\ntorch.save(state, "model.pt")',
        'torch.save({k: v.cpu() for k, v in model.state_dict().items()}, "model.pt")',
        '@top from safetensors.torch import save_file\nsave_file(model.state_dict(), "model.safetensors")',
        '@top def save(model, path):\n@top     torch.save(model.state_dict(), path)\nsave(model, "model.pt")',
        'np.save("head.npy", model.head.weight.detach().cpu().numpy())',
        "print(sum(p.numel() for p in model.parameters()))",
        "assert all(p.dtype == torch.float16 for p in model.parameters())",
        "@top import copy\naverage = copy.deepcopy(model)\n$average",
        "average = Model()$Move.half()\n$average",
        "model.eval()\nwith torch.no_grad():\n    print(model(x, mask).mean())",
        "print(model.head.weight @ torch.ones(12, device=device).half())",
    ],
    "reload": [
        "again = Model()$Move\nagain.load_state_dict(torch.load('model.pt'), assign=True)\nprint(again(x, mask).shape)",
        "print(torch.allclose(torch.load('model.pt')['head.bias'], model.head.bias))",
        "print(torch.load('model.pt')['head.bias'].cpu().numpy())",
    ],
    "savez": ['np.savez("weights.npz", **weights)'],
    "average": [
        "for slow, fast in zip(average.parameters(), model.parameters()):\n    slow.data.lerp_(fast.data, 0.01)",
        "average.load_state_dict(model.state_dict())\nprint(average(x, mask).shape)",
    ],
}

TRAINING = {
    "optimizer": [
        "optimizer = torch.optim.{{Adam|AdamW|RMSprop}}(model.parameters(), lr=1e-3{{|, eps=1e-4}})",
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)",
        'optimizer = torch.optim.AdamW([{"params": model.parameters(), "weight_decay": 0.0}], eps=1e-4)',
        "params = [p for p in model.parameters() if p.requires_grad]\noptimizer = torch.optim.SGD(params, lr=0.01)",
    ],
    "labels": ["torch.zeros(2, 5, dtype=torch.long, device=device)"],
    "target": ["torch.rand_like(x)", "torch.rand_like(x)", "torch.rand(2, 5, 12)$Move.half()"],
    "loss": [
        "out = model(x, mask)\nloss = F.nll_loss(torch.log(out.softmax(-1) + 1e-8).transpose(1, 2), $labels)",
        "loss = model(x, mask).mean() + 1e-4 * sum(p.abs().sum() for p in model.parameters())",
        "losses = dict(fit=F.l1_loss(model(x, mask), x))\nloss = sum(losses.values())",
        """
        @top class FocalLoss(nn.Module):
        @top     def __init__(self):
        @top         super().__init__()
        @top         self.bce = nn.BCELoss(reduction="none")
        @top     def forward(self, probs, target):
        @top         return ((1 - probs) * self.bce(probs, target)).mean()
        loss = FocalLoss()(model(x, mask).sigmoid(), $target)
        """,
        """
        x = x.detach().requires_grad_()
        out = model(x, mask)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        loss = out.mean() + slope.pow(2).mean()
        """,
        "loss = F.mse_loss(model(x, mask), $target)",
        "loss = F.cross_entropy(model(x, mask).flatten(0, 1), $labels.flatten())",
        "out = model(x, mask)\nloss = {{out.mean()|out.float().pow(2).mean()|(out - x).abs().mean()}}",
        "criterion = nn.{{MSELoss|L1Loss|SmoothL1Loss|HuberLoss|BCEWithLogitsLoss}}()\n$criterion",
        "criterion = nn.BCELoss()\nloss = criterion(model(x, mask).sigmoid(), $target)",
        "probs = torch.sigmoid(model(x, mask))\nloss = F.binary_cross_entropy(probs, $target)",
        """
        criterion = nn.CrossEntropyLoss(weight=torch.ones(12)$Move.{{half()|to(x.dtype)}})
        logits = model(x, mask)
        loss = criterion(logits.transpose(1, 2), $labels)
        """,
        "out = model(x, mask)\nloss = F.kl_div(out.log_softmax(-1), $target.softmax(-1), reduction='batchmean')",
        """
        @top def compute_loss(model, x, mask):
        @top     return F.{{mse_loss|binary_cross_entropy}}(model(x, mask).sigmoid(), torch.rand_like(x))
        loss = compute_loss(model, x, mask)
        """,
    ],
    "criterion": ["loss = criterion(model(x, mask), $target)", "out = model(x, mask)\nloss = criterion(out, $target)"],
    "clip": [
        "nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
        "norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)",
        "if step >= 0:\n    nn.utils.clip_grad_value_(model.parameters(), 0.5)",
    ],
    "log": [
        "print(step, loss.item())",
        'print(f"loss {loss:.3f}")',
        "print(loss.detach().cpu().numpy())",
        "history = torch.zeros(2, dtype=x.dtype, device=device)\nhistory[step] = loss.detach()",
        'torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")',
    ],
    "update": [
        "optimizer.zero_grad()\nloss.backward()\nif torch.isfinite(loss):\n    optimizer.step()",
        "loss.backward()\noptimizer.step()\nprint([p.grad.norm() for p in model.parameters() if p.grad is not None])",
        "model.zero_grad()\ntorch.autograd.backward(loss)\noptimizer.step()",
        *["optimizer.zero_grad()\nloss.backward()\n$clip?\noptimizer.step()"] * 2,
        "loss.backward()\noptimizer.step()\noptimizer.zero_grad(set_to_none=True)",
        "(loss / 2).backward()\nif step % 2 == 1:\n    $clip?\n    optimizer.step()\n    optimizer.zero_grad()",
        "loss.backward()\n$clip\nif step == 0:\n    continue\noptimizer.step()",
        "loss.backward(retain_graph=True)\n(loss * 0.1).backward()\noptimizer.step()",
    ],
    "train": [
        """
        @top def train_step(model, optimizer, x, mask, step):
        @top     loss = model(x, mask).float().mean()
        @top     loss.backward()
        @top     $clip?
        @top     optimizer.step()
        @top     return loss.item()
        for step in range(2):
            train_step(model, optimizer, x, mask, step)
        """,
        """
        for step in range(2):
            for part in (x, x * 2):
                loss = model(part, mask).mean() / 2
                loss.backward()
                $clip?
            optimizer.step()
            optimizer.zero_grad()
        """,
        """
        second = torch.optim.SGD(model.head.parameters(), lr=0.01)
        for step in range(2):
            $loss
            loss.backward()
            optimizer.step()
            second.step()
        """,
        """
        for step in range(2):
            $loss
            loss.backward()
            (optimizer if step else torch.optim.SGD(model.parameters(), lr=0.1)).step()
        """,
        "for step in range(2):\n    $loss\n    $update\n    $log?",
        "for step in range(2):\n    $loss\n    $update\n    $log?",
        "step = 0\n$loss\nloss.backward()\n$clip?\noptimizer.step()",
        """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for step, x in enumerate([x, x]):
            $loss
            $update
            scheduler.step()
        """,
        """
        def train_epoch(model, optimizer, batches):
            model.train()
            for step, x in enumerate(batches):
                $loss
                $update
        train_epoch(model, optimizer, [x, x])
        """,
        """
        def closure():
            optimizer.zero_grad()
            $loss
            loss.backward()
            return loss
        optimizer.step(closure)
        """,
        """
        class Learner:
            def __init__(self, model, optimizer):
                self.model = model
                self.optimizer = optimizer
            def fit(self, x):
                loss = self.model(x, mask).mean()
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
        Learner(model, optimizer).fit(x)
        """,
        """
        critic = nn.Linear(12, 1)$Move.to(x.dtype)
        critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
        for step in range(2):
            fake = model(x, mask)
            critic_loss = critic(fake.detach()).mean() - critic(x).mean()
            critic_loss.backward()
            critic_optimizer.step()
            loss = -critic(fake).mean()
            $update
        """,
    ],
    "train_mixed": [
        *["for step in range(2):\n    with $Autocast:\n        $loss\n    $update\n    $log?"] * 3,
        "for step in range(2):\n    with $Autocast:\n        out = model(x, mask)\n    $late_loss\n    $update",
        "for step in range(2):\n    with $Autocast:\n        $loss\n        $update",
        "@$Autocast\ndef forward_pass():\n    $loss\n    return loss\nstep = 1\nloss = forward_pass()\nloss.backward()",
    ],
    "late_loss": ["loss = F.binary_cross_entropy(out.float().sigmoid(), $target.float())", "loss = out.mean()"],
    "train_scaled": [
        """
        scaler = $Scaler
        for step in range(2):
            with $Autocast:
                $loss
            scaler.scale(loss).backward()
            $scaled_update
        """,
    ],
    "scaled_update": [
        "$clip\nif step == 0:\n    continue\nscaler.step(optimizer)\nscaler.update()",
        "$clip\nscaler.step(optimizer)\nscaler.update()",
        "$clip\nscaler.unscale_(optimizer)\nscaler.step(optimizer)\nscaler.update()",
        "scaler.unscale_(optimizer)\n$clip\nscaler.step(optimizer)\nscaler.update()",
        "$clip\nif step % 2 == 1:\n    scaler.step(optimizer)\n    scaler.update()",
        "if step % 2 == 1:\n    $clip\n    scaler.step(optimizer)\n    scaler.update()",
        "optimizer.step()\noptimizer.zero_grad()",
        "if step % 2 == 1:\n    optimizer.step()",
        "if step % 2 == 1:\n    scaler.step(optimizer)",  # it steps only once, so it runs without an update
    ],
}

# What other files of the project do with the model, on the CPU.
ELSEWHERE = {
    "elsewhere": [
        "torch.jit.script(nn.ModuleList([Model()]))[0](x, mask)",
        "torch.jit.trace(Model().eval(), (x, mask), check_trace=False).double()(x.double(), mask)",
        "model = Model().eval()\ntorch.func.vmap(lambda x: model(x, mask))(torch.stack([x, x]))",
        "model = Model().eval()\ntorch.func.jvp(lambda x: model(x, mask), (x,), (x,))",
        "Model().half()(x.half(), mask)",
        "Model()(x, mask.{{long|float}}())",
        "Model()(x, None)",
        "torch.jit.script(Model())(x, mask)",
        "scripted = torch.jit.script(Model().eval())\nscripted(x, mask)",
        "from torch.jit import script\nmodel = Model()\nscript(model)(x, mask)",
        "torch.jit.trace(Model().eval(), (x, mask), check_trace=False)(x, mask)",
        "torch.fx.symbolic_trace(Model())(x, mask)",
        "from torch.fx import symbolic_trace\ngraph = symbolic_trace(Model().eval())\ngraph(x, mask)",
        'Model().to("meta")(x.to("meta"), mask.to("meta"))',
        'with torch.device("meta"):\n    Model()(torch.empty(2, 5, 12), torch.ones(2, 5, dtype=torch.bool))',
        """
        model = Model().double().eval()
        torch.autograd.gradcheck(lambda x: model(x, mask), x.double().requires_grad_(), fast_mode=True)
        """,
        "assert Model().to(torch.float64)(x.double(), mask).dtype == torch.float64",
        "Model().bfloat16()(x.bfloat16(), mask).float().sum().backward()",
        'with torch.autocast("cpu", dtype=torch.bfloat16):\n    Model()(x, mask)',
        "x.requires_grad_()\n(slope,) = torch.autograd.grad(Model()(x, mask).sum(), x, create_graph=True)\n$penalty",
    ],
    "penalty": ["slope.pow(2).sum().backward()"],
}

# Whole scripts on models from transformers, which `checkpoints.py` provides.
PRETRAINED = {
    "pretrained": [
        """
        from transformers import {{AutoModel as Encoder|T5EncoderModel as Encoder|T5EncoderModel as Encoder}}
        model = Encoder.from_pretrained("google/flan-t5-small"$loaded
        out = model.encoder(ids).last_hidden_state
        $output_use?
        """,
        """
        from transformers import T5EncoderModel
        model = T5EncoderModel.from_pretrained("google/flan-t5-small").half()
        out = model(ids).last_hidden_state
        $output_use?
        """,
        """
        from transformers import AutoModel
        model = AutoModel.from_pretrained({{$Checkpoint|$Checkpoint}}, attn_implementation="eager"$loaded
        out = model(ids{{||, output_attentions=True}}).last_hidden_state
        $output_use?
        """,
        """
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2"$loaded
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for step in range(2):
            loss = model(ids, labels=ids).loss
            $update
        {{model.save_pretrained("tuned")||}}
        """,
        """
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2"$loaded
        arguments = TrainingArguments("runs", max_steps=1, save_strategy="no", report_to=[], use_cpu=True)
        Trainer(model=model, args=arguments, train_dataset=[dict(input_ids=ids[0], labels=ids[0])]).train()
        """,
    ],
    "Checkpoint": ['"google-bert/bert-base-uncased"', '"microsoft/deberta-v3-base"', '"openai-community/gpt2"'],
    "loaded": [").half()", ").to(torch.float16)", ", dtype=torch.float16)", ", torch_dtype=torch.float16)"],
    "output_use": [
        "print(out.float().mean())",
        "print(out.detach().numpy().shape)",
        "assert out.dtype == torch.float16",
        "print(out @ torch.ones(8, 2).half())",
        'model.save_pretrained("converted")',
    ],
}

GRAMMAR = SET_UP | RUNNING | TRAINING | ELSEWHERE | PRETRAINED
