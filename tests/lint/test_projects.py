"""Precision across a real project's layout: classes found by name, models out of view, demos and DeepSpeed."""

from textwrap import dedent

import pytest

from lint.project import IMPORTS, MODEL, lint, linter_of, verdict

RUN = "\nwith torch.autocast('cuda'):\n    net(torch.randn(2, 4, 8))\n"
FACTORY = MODEL + "\n\ndef small(**options):\n    return Attention()\n"
REGISTERED = "from timm.models import register_model\n" + FACTORY.replace("def small", "@register_model\ndef small")
OUTER = """
    import importlib
    from torch import nn
    def make(config):
        where, name = config["target"].rsplit(".", 1)
        return getattr(importlib.import_module(where), name)(**config.get("params", {}))
    class Outer(nn.Module):
        def __init__(self, part):
            super().__init__()
            self.part = make(part)
        def forward(self, x):
            return self.part(x)
"""
NESTED = "net:\n  target: outer.Outer\n  params:\n    part:\n      target: model.Attention\n"
HYDRA = "import hydra\ndef main(cfg):\n    net = hydra.utils.instantiate(cfg.net)" + RUN.replace("\n", "\n    ")
OPTION = (
    "import argparse\np = argparse.ArgumentParser()\np.add_argument('--net', default={!r})\nargs = p.parse_args()\n"
)
PIPELINE = """
    import deepspeed
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
    from model import Attention
    class Pipe(PipelineModule):
        def __init__(self):
            super().__init__(layers=[LayerSpec(torch.nn.Linear, 8, 8), TiedLayerSpec("a", Attention, 8)])
    deepspeed.initialize(model=Pipe(), config={"fp16": {"enabled": True}})[0].train_batch()
"""
FLAGS = """
    import argparse, pytorch_lightning as pl
    from model import Attention
    args = pl.Trainer.add_argparse_args(argparse.ArgumentParser()).parse_args()
    pl.Trainer.from_argparse_args(args{}).fit({})
"""

CHECKPOINT = "def checkpoint(function, inputs):\n    return function(*inputs)\n"
CHECKPOINTED = """
from helpers import checkpoint
from model import Attention
class Block(Attention):
    def forward(self, x):
        return checkpoint(super().forward, (x,))
for a in "abcdefghijklmnopqrstuvwxyz" "abcdefghijklmnopqrstuvwxyz" "abcdefghijklmnopqrstuvwxyz":
    for b in "abcdefghijklmnopqrstuvwxyz" "abcdefghijklmnopqrstuvwxyz":
        c = a
net = Block()
"""

FOUND_BY_NAME = {
    "targets within targets": (
        "import yaml\nfrom outer import make\nnet = make(yaml.safe_load(open('net.yaml'))['net'])" + RUN,
        {"outer.py": OUTER, "net.yaml": NESTED},
    ),
    "hydra's key": (HYDRA, {"conf/config.yaml": "net:\n  _target_: model.Attention\n  dim: 8\n"}),
    "hydra's group": (HYDRA, {"conf/net/small.yaml": "_target_: model.Attention\n"}),
    "import of a computed name": (
        OPTION.format("del") + "import importlib\nnet = importlib.import_module(f'mo{args.net}').Attention()" + RUN,
        {},
    ),
    "__dict__": (
        OPTION.format("small") + "import model\nnet = model.__dict__[args.net]()" + RUN,
        {"model.py": FACTORY},
    ),
    "globals": ("from model import Attention\nnet = globals()['Attention']()" + RUN, {}),
    "eval": ("import model\nnet = eval('model.Attention')()" + RUN, {}),
    "timm's registry": ("import timm\nnet = timm.create_model('small')" + RUN, {"model.py": REGISTERED}),
    "a checkpointing helper, late in a long run": (CHECKPOINTED + RUN, {"helpers.py": CHECKPOINT}),
    "pipeline": (PIPELINE, {}),
    "lightning's flags": (FLAGS.format("", "Attention()"), {}),
    "a wrapper of another library": (
        "from apex.parallel import DistributedDataParallel as DDP\nimport model\nnet = DDP(model.Attention())" + RUN,
        {},
    ),
}


def findings_of(folder, script, others):
    files = {"model.py": MODEL, "train.py": "import torch\n" + dedent(script), **others}
    return lint(folder, {name: text for name, text in files.items() if text is not None}, "attention-overflow")


def is_supposed(finding):
    return any(step.message.startswith("supposed") for step in finding.related)


@pytest.mark.parametrize("name", FOUND_BY_NAME)
def test_a_class_that_is_found_by_name_is_followed(tmp_path, name):
    (finding,) = findings_of(tmp_path, *FOUND_BY_NAME[name])
    assert (finding.severity, is_supposed(finding)) == ("warning", False)


PICKLED = "import model\nnet = torch.load('net.pt')"
TRAINER = """
    from accelerate import Accelerator
    class Trainer:
        def __init__(self, net, fp16=False):
            self.accelerator = Accelerator(mixed_precision="fp16" if fp16 else "no")
            self.net = self.accelerator.prepare(net)
"""
OTHER = "class Other(nn.Module):\n    def forward(self, x):\n        return x\n"
KIT = {
    "model.py": None,
    "kit/__init__.py": "from kit.nets import Attention",
    "kit/nets.py": MODEL,
    "kit/fit.py": TRAINER,
}
ZOO = {f"kit/zoo/net{number}.py": OTHER for number in range(100)}
HELPER = "def attend(q, k, v):\n    return (q @ k.transpose(-2, -1)).softmax(dim=-1) @ v\n"
USES_HELPER = "from helpers import attend\n" + MODEL[: MODEL.rindex("return")] + "return attend(q, k, v)\n"
IN_REGISTRY = MODEL.replace("class ", "@MODELS.register()\nclass ")
PROBES = {"model.py": "", "kit/__init__.py": "", "kit/probes/__init__.py": IN_REGISTRY}
AS_SCRIPT = "if __name__ == '__main__':\n    print(Attention)\n"
DETECTRON = "from detectron2.engine import DefaultTrainer\nclass Own(DefaultTrainer): ...\nOwn(None).train()"
AMP = "SOLVER:\n  AMP:\n    ENABLED: {}\n"
MMENGINE = "from mmengine.runner import Runner\nRunner.from_cfg(None).train()"
KEEPS_FP32 = """
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Attention()
        def forward(self, x):
            with torch.autocast("cuda", enabled=False):
                return self.inner(x.float())
"""

OUT_OF_VIEW = {
    "unpickled": (PICKLED + RUN, {}, "warning"),
    "unpickled and halved": (PICKLED + ".half()\nnet(torch.randn(4).half())", {}, "warning"),
    "halved only to be saved": (PICKLED + "\ntorch.save(net.half(), 'small.pt')", {}, "hint"),
    "in fp32": (PICKLED + "\nnet(torch.randn(4))", {}, "hint"),
    "an fp32 script runs it too": (PICKLED + RUN, {"predict.py": IMPORTS + "Attention()(x)"}, "warning"),
    "handed to a framework": (PICKLED + "\nimport lightning\nlightning.Trainer(precision=16).fit(net)", {}, "warning"),
    "a package with its trainer": ("", KIT, "warning"),
    "a large library with its trainer": ("", KIT | ZOO, "hint"),
    "any of timm's names": (
        "import sys, timm, model\nnet = timm.create_model(sys.argv[1])" + RUN,
        {"model.py": REGISTERED},
        "warning",
    ),
    "detectron2 with AMP": (DETECTRON, {"model.py": IN_REGISTRY, "a.yaml": AMP.format(True)}, "warning"),
    "detectron2 without": (DETECTRON, {"model.py": IN_REGISTRY, "a.yaml": AMP.format(False)}, "hint"),
    "mmengine with AMP": (MMENGINE, {"model.py": IN_REGISTRY, "a.py": "o = dict(type='AmpOptimWrapper')"}, "warning"),
    "mmengine without": (MMENGINE, {"model.py": IN_REGISTRY}, "hint"),
    "a helper in another file": (PICKLED + RUN, {"model.py": USES_HELPER, "helpers.py": HELPER}, "warning"),
    "a helper that no model calls": (PICKLED + RUN, {"model.py": OTHER, "helpers.py": HELPER}, "hint"),
    "an installed model": ("import clip, model\nnet, _ = clip.load('RN50')" + RUN, {}, "hint"),
    "one of timm's own": ("import model, timm\nnet = timm.create_model('resnet50')" + RUN, {}, "hint"),
    "a file that nothing loads": ("net = torch.load('net.pt')" + RUN, {}, "hint"),
    "a class that nothing uses": (
        "from model import Other\nOther()\n" + PICKLED + RUN,
        {"model.py": MODEL + OTHER},
        "hint",
    ),
    "a subpackage that nothing names": (PICKLED + RUN, PROBES, "hint"),
    "one that the script imports": ("import kit.probes\n" + PICKLED + RUN, PROBES, "warning"),
    "one that may be imported by name": (PICKLED + RUN, PROBES | {"a.py": "__import__(input())"}, "warning"),
    "another script's own": (PICKLED + RUN, {"model.py": "", "export.py": IN_REGISTRY + AS_SCRIPT}, "hint"),
    "a script that the run imports": (PICKLED + RUN, {"model.py": IN_REGISTRY + AS_SCRIPT}, "warning"),
    "vendored": (PICKLED + RUN, {"model.py": None, "third_party/model.py": MODEL}, "hint"),
    "only a test loses its model": ("", {"tests/test_net.py": "import torch\n" + PICKLED + RUN}, "hint"),
    "the same run keeps it in fp32": (PICKLED + RUN + "model.Attention()(torch.randn(2, 4, 8))", {}, "nothing"),
    "its owner keeps it in fp32": (PICKLED + RUN, {"model.py": MODEL + dedent(KEEPS_FP32)}, "hint"),
    "lightning's flag is only on offer": (FLAGS.format("", "torch.load('net.pt')"), {}, "hint"),
}


@pytest.mark.parametrize("name", OUT_OF_VIEW)
def test_the_projects_models_stand_in_for_one_that_is_out_of_view(tmp_path, name):
    script, others, expected = OUT_OF_VIEW[name]
    findings = findings_of(tmp_path, script, others)
    assert [finding.severity for finding in findings] == ([] if expected == "nothing" else [expected])
    assert all(is_supposed(finding) == (expected == "warning") for finding in findings)


def test_a_layer_beyond_the_deepest_call_is_supposed_to_run(tmp_path):
    script = """
        from model import Attention
        class Wrapper(torch.nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
            def forward(self, x):
                return self.inner(x)
        net = Wrapper(Wrapper(Wrapper(Wrapper(Wrapper(Attention())))))
    """
    (finding,) = findings_of(tmp_path, dedent(script) + RUN, {})
    assert (finding.severity, is_supposed(finding)) == ("warning", True)


def test_a_supposition_changes_no_cast(tmp_path):
    (finding,) = findings_of(tmp_path, PICKLED + RUN, {})
    assert {edit.path for fix in finding.fixes for edit in fix.edits} == {str(tmp_path / "model.py")}
    assert [(step.line, step.message[:8]) for step in finding.related] == [(5, "supposed"), (4, "fp16 aut")]


def test_a_supposition_follows_the_edits_of_another_file(tmp_path):
    linter = linter_of(tmp_path, {"model.py": MODEL, "train.py": ""}, select=["attention-overflow"])
    linter.set_text(tmp_path / "model.py", MODEL)
    for script, expected in ((PICKLED + RUN, "warning"), (PICKLED, "hint"), (PICKLED + RUN, "warning")):
        linter.set_text(tmp_path / "train.py", "import torch\n" + script)
        list(linter.index_steps())
        assert [finding.severity for finding in linter.lint_file(tmp_path / "model.py").findings] == [expected]


@pytest.mark.parametrize("script", ["demo.py", "examples/run.py", "tests/test_model.py", "predict.py"])
def test_a_demo_in_fp32_leaves_the_hint(tmp_path, script):
    expected = "nothing" if script == "predict.py" else "hint"
    assert verdict(tmp_path, "", {script: IMPORTS + "Attention()(x)"}) == expected


SQUARES = """
    import torch
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = torch.nn.Linear(8, 8)
        def forward(self, x):
            h = self.proj(x)
            return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
"""
IMPORTS_FRAMEWORKS = """\
import accelerate, lightning, transformers
from accelerate import DeepSpeedPlugin
from model import Net
"""
LAUNCHER = "mixed_precision: fp16\ndistributed_type: {}\n"
WITH_DEEPSPEED = {
    "transformers.Trainer(Net(), transformers.TrainingArguments(fp16=True{})).train()": ", deepspeed='ds.json'",
    "lightning.Trainer(precision='16-mixed'{}).fit(Net())": ", strategy='deepspeed_stage_2'",
    "lightning.Fabric(precision=16{}).setup(Net())": ", strategy=lightning.fabric.strategies.DeepSpeedStrategy()",
    "accelerate.Accelerator(mixed_precision='fp16'{}).prepare(Net())": ", deepspeed_plugin=DeepSpeedPlugin()",
}


def warns_of_squares(folder, script, others):
    files = {
        "model.py": SQUARES,
        "train.py": IMPORTS_FRAMEWORKS + script,
    }
    return any(finding.severity == "warning" for finding in lint(folder, files | others, "variance-overflow"))


@pytest.mark.parametrize("script", WITH_DEEPSPEED)
def test_deepspeed_halves_the_model_where_autocast_would_square_in_fp32(tmp_path, script):
    config = {"ds.json": '{"fp16": {"enabled": "auto"}}'}
    assert warns_of_squares(tmp_path, script.format(WITH_DEEPSPEED[script]), config)
    assert not warns_of_squares(tmp_path, script.format(""), config)


@pytest.mark.parametrize("kind", ["DEEPSPEED", "MULTI_GPU"])
def test_accelerates_file_can_choose_deepspeed(tmp_path, kind):
    script = "accelerate.Accelerator().prepare(Net())"
    assert warns_of_squares(tmp_path, script, {"launch.yaml": LAUNCHER.format(kind)}) == (kind == "DEEPSPEED")


def test_an_installed_model_can_halve_itself(tmp_path):
    script = "import torch, other\nnet = other.build()\nnet.convert_to_fp16()\ntorch.optim.Adam(net.parameters())\n"
    assert [finding.severity for finding in lint(tmp_path, {"train.py": script}, "optimizer-half")] == ["warning"]


@pytest.mark.parametrize("test", ["host.state.stopped", "torch.version.hip"])
def test_a_switch_of_an_installed_package_can_be_off(tmp_path, test):
    script = f"import host\ndef main():\n    if {test}:\n        return\n    Attention().half()(x.half())\nmain()"
    assert verdict(tmp_path, script) == "warning"


def test_a_plug_in_imports_from_its_own_top_folder(tmp_path):
    files = {
        "pyproject.toml": "",
        "__init__.py": "",
        "parts/__init__.py": "",
        "parts/model.py": MODEL,
        "nodes/__init__.py": "",
        "nodes/run.py": "from parts.model import Attention\ndef run(x):\n    return Attention().half()(x.half())\n",
    }
    [finding] = lint(tmp_path, files, "attention-overflow")
    assert (finding.severity, finding.related[0].path) == ("warning", str(tmp_path / "nodes/run.py"))
