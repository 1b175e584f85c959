"""What is recorded at an exception, and what is left alone."""

import copy
import gc
import json
import pickle
import runpy
import sys
import textwrap
import traceback
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from firstfault.api.catalogue import project_catalogue
from firstfault.api.running.reporting import report_with_records
from firstfault_engine.readers.files.reading import read_output
from firstfault_probe.channel import Channel
from firstfault_probe.watching import Watch
from run.helpers import line_of, run, write

MIB = 1024**2
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    watch = Watch(Channel(str(write(tmp_path, "", "records"))))
    watch.start()
    yield watch
    watch.stop()


@pytest.fixture
def crash(tmp_path, watch):
    """Runs a script in this process, and returns the cause of its report."""

    def crash(code):
        script = write(tmp_path, "import torch\nfrom torch import nn\n" + textwrap.dedent(code))
        try:
            runpy.run_path(str(script))
        except Exception as error:
            while error.__traceback__.tb_frame.f_code.co_filename != str(script):
                error.__traceback__ = error.__traceback__.tb_next
            printed = "".join(traceback.format_exception(error))
        log = read_output([printed.encode()], "output", project_catalogue().needles)
        return report_with_records(log, list(Channel(watch.channel.path).read_new()), tmp_path, 1, None).cause

    crash.line_of = lambda text: line_of(tmp_path / "train.py", text)
    return crash


def test_modules_frames_and_operands(crash):
    cause = crash("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.pool = nn.Flatten()
                self.head = nn.Linear(10, 2)
            def forward(self, x, scale=None):
                x = self.pool(x)
                return self.head(x)
        model = nn.Sequential(nn.ReLU(), Block())
        batch = {"image": torch.zeros(4, 3, 2), "label": torch.tensor([0, 5])}
        loss = torch.zeros(())
        loss = model(batch["image"])
    """)
    state = cause.crash_state
    assert [(each.name, each.type) for each in state.modules] == [
        ("", "Sequential"),
        ("1", "Block"),
        ("1.head", "Linear"),
    ]
    _, block, head = state.modules
    assert [each.line for each in block.built_at][-1] == crash.line_of("model = ")
    assert [each.line for each in head.built_at][-2:] == [crash.line_of("model = "), crash.line_of("nn.Linear")]
    assert (block.inputs["x"].shape, head.inputs["input"].shape) == ([4, 3, 2], [4, 6])
    assert (head.parameters["weight"].shape, head.sizes["in_features"]) == ([2, 10], 10)
    assert (state.function, state.operands["self.weight"].dtype) == ("forward", "float32")
    top, inner = state.frames
    assert set(top.named) == {"model", "batch", "batch['image']"}
    assert top.values["batch"].items["label"].highest == 5
    assert (inner.function, inner.values["x"].shape) == ("forward", [4, 6])
    assert cause.observations == [
        f"`1.head` (Linear), built at train.py:{crash.line_of('nn.Linear')}, was called with "
        "`input` (float32 [4, 6] on cpu). It has `weight` (float32 [2, 10] on cpu)."
    ]


@pytest.mark.parametrize(
    ("code", "sentence"),
    [
        ("nn.Embedding(5, 2)(torch.tensor([1, -100]))", "Index -100, in a table of 5 rows."),
        ("nn.CrossEntropyLoss()(torch.ones(3, 5), torch.tensor([-100, 5, 0]))", "Label 5, with scores for 5 classes."),
        (
            "a, b = torch.ones(2), torch.ones(3).double()\na @ b",
            "train.py:4 had `a` (float32 [2] on cpu), `b` (float64 [3] on cpu).",
        ),
        (
            "x, xs = torch.ones(9), [torch.ones(2), torch.ones(2), torch.ones(3)]\ntorch.stack([x for x in xs])",
            "train.py:4 had `xs` (list of 3: float32 [2], float32 [3]).",
        ),
        (
            "import numpy\nimage = numpy.zeros((2, 2))\nnn.Linear(2, 2)(image)",
            "Linear, built at train.py:5, was called with `input` (NumPy float64 [2, 2]).",
        ),
    ],
)
def test_sentences(crash, code, sentence):
    assert crash(code).observations[0].startswith(sentence)


def test_a_copy_has_the_line_of_its_original(crash):
    cause = crash("""
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        layer.linear2 = nn.Linear(7, 4)
        model = nn.TransformerEncoder(layer, 2)
        del layer
        model(torch.ones(1, 3, 4))
    """)
    assert [(each.name, each.built_at[-1].line) for each in cause.crash_state.modules] == [
        ("", crash.line_of("model = ")),
        ("layers.0", crash.line_of("EncoderLayer")),
        ("layers.0.linear2", crash.line_of("nn.Linear")),
    ]


def test_an_ignored_label_is_not_blamed(crash):
    assert crash("nn.functional.cross_entropy(torch.ones(3, 5), torch.tensor([-100, 1]))").crash_state.lookup is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="DataParallel would want the model on the GPU")
def test_an_error_that_a_framework_raises_anew(crash):
    cause = crash("""
        class Wrapper(nn.Module):
            def forward(self, ids):
                try:
                    return self.table(ids)
                except IndexError as error:
                    raise RuntimeError("the step failed") from error
        model = Wrapper()
        model.table = nn.Embedding(3, 2)
        nn.DataParallel(model)(torch.tensor([3]))
    """)
    assert cause.observations[0] == "Index 3, in a table of 3 rows."
    assert [each.function for each in cause.crash_state.frames] == ["<module>", "forward"]
    assert cause.crash_state.modules[-1].name == "table"


TOKENIZER = """
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2Model, PreTrainedTokenizerFast
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2, "?": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    config = GPT2Config(vocab_size=5, n_positions=3, n_embd=4, n_layer=1, n_head=1, bos_token_id=4, eos_token_id=4)
    model = GPT2Model(config)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
"""


def test_a_token_that_was_added(crash):
    cause = crash(TOKENIZER + '    model(**tokenizer(["a", "a b"], padding=True, return_tensors="pt"))')
    added = crash.line_of("add_special_tokens")
    assert cause.observations[0] == f"Token id 5, in a table of 5 rows. The token was added at train.py:{added}."
    table = cause.crash_state.modules[-1]
    assert (table.name, table.built_at[-1].line) == ("wte", crash.line_of("GPT2Model(config)"))


def test_a_position_is_not_taken_for_an_added_token(crash):
    cause = crash(TOKENIZER + "    model(torch.zeros(1, 6, dtype=torch.long))")
    assert (cause.observations[0], cause.crash_state.added_tokens) == ("Index 5, in a table of 3 rows.", [])


def test_none_of_the_users_code_runs_and_no_data_is_kept(crash, watch, capsys):
    cause = crash("""
        def spy(*_):
            print("ran")
        class Odd(list):
            __repr__ = __str__ = __len__ = __iter__ = __getitem__ = __getattr__ = __eq__ = spy
            size = __class__ = __dict__ = property(spy)
        class Loud(torch.Tensor):
            shape = property(spy)
            __torch_function__ = classmethod(spy)
        odd, loud = Odd([torch.ones(2)]), torch.tensor([3, 4]).as_subclass(Loud)
        name, prices, vocabulary = "Ada Lovelace", torch.tensor([1234.5]), {"Lovelace": 987654}
        raise ValueError("bad row") if True else (odd.size, odd.other, odd[0], loud, name, prices, vocabulary)
    """)
    values = cause.crash_state.frames[-1].values
    assert (values["odd[0]"].shape, values["loud"].highest, values["name"].shape) == ([2], 4, [12])
    assert "odd.size" not in values
    assert capsys.readouterr().out == ""
    sent = Path(watch.channel.path).read_text()
    assert [text for text in ("Lovelace", "1234.5", "987654") if text in sent] == []


def test_no_tensor_is_read_after_a_device_side_assert(crash):
    cause = crash(
        TOKENIZER
        + """
    def failed(module, inputs):
        raise RuntimeError("CUDA error: device-side assert triggered")
    model.wpe.register_forward_pre_hook(failed)
    ids = torch.tensor([[1]])
    model(ids)
    """
    )
    ids = cause.crash_state.frames[0].values["ids"]
    assert ids.model_dump(exclude_defaults=True) == {"type": "Tensor"}
    assert cause.observations[0].startswith(
        f"The tokenizer grew from 5 to 6 tokens at train.py:{crash.line_of('<pad>')}"
    )


def test_a_job_that_logs_errors_and_goes_on(watch):
    """It sends few records, its modes see nothing of us, and what it deletes is freed."""
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    for step in range(50):
        batch = torch.ones(2, dtype=torch.long)
        reference = weakref.ref(batch)
        with Mode():
            try:
                raise ValueError(f"bad batch {step}" if batch is not None else "")
            except ValueError:
                traceback.format_exc()
        del batch
        assert reference() is None
    records = [json.loads(line) for line in Path(watch.channel.path).read_text().splitlines()]
    assert [each["message"] for each in records if each["kind"] == "exception"] == [f"bad batch {n}" for n in range(3)]
    assert seen == []


@pytest.mark.parametrize("hook", ["trace", "profile"])
def test_a_debugger_that_shows_an_error_costs_the_job_no_variable(watch, hook):
    def debugger(frame, event, argument):
        if frame.f_code is step.__code__:
            traceback.format_exc()
        return debugger if frame.f_code is step.__code__ else None

    def step():
        total = 3
        try:
            raise ValueError("bad batch")
        except ValueError:
            return abs(total) + total

    install, former = getattr(sys, f"set{hook}"), getattr(sys, f"get{hook}")()
    install(debugger)
    try:
        assert step() == 6
    finally:
        install(former)


def test_results_and_pickles_are_those_of_a_plain_run(tmp_path):
    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        model(torch.randn(8, 4)).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        fields = [list(vars(each)) for each in pickle.loads(pickle.dumps(model)).modules()]
        return [each.tolist() for each in model.state_dict().values()], fields, weakref.ref(model)

    plain = trained()
    watch = Watch(Channel(str(write(tmp_path, "", "records"))))
    watch.start()
    try:
        watched = trained()
    finally:
        watch.stop()
    assert watched[:2] == plain[:2]
    assert watched[2]() is None


def test_a_module_that_is_made_in_compiled_code_breaks_no_graph(watch):
    def loss(scores, labels):
        return nn.CrossEntropyLoss()(scores, labels)

    given = torch.ones(2, 3), torch.tensor([0, 1])
    assert torch.compile(loss, backend="eager", fullgraph=True)(*given) == loss(*given)


def test_a_module_that_is_copied_in_compiled_code_draws_no_warning(watch, recwarn):
    layer, given = nn.ReLU(), torch.ones(2)
    assert torch.compile(lambda x: copy.deepcopy(layer)(x), backend="eager")(given).equal(given)
    assert [each for each in recwarn if "_getframe" in str(each.message)] == []


FULL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Linear(1, 2**20, bias=False)
        def forward(self, x, is_last):
            hidden = self.wide(x).tanh().tanh().sum()
            return torch.empty(2**50, device=x.device) if is_last else hidden
    model, data = Net().to(DEVICE), torch.ones(2**23, 1, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    model(data[:2], False).backward()
    optimizer.step()
    history, total = [], 0
    for step in range(6):
        history.append(torch.ones(2**20, device=DEVICE))
        total += model(data[:1], False)
    model(data[:2], True)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_cuda)])
def test_what_holds_the_memory(crash, device):
    def sizes(cause):
        assert cause.crash_state.memory.device == device
        return Counter({(each.kind, each.name): each.size for each in cause.crash_state.memory.holders})

    gc.collect()
    left_by_other_tests = sizes(crash(f"one = torch.ones(1, device='{device}')\none.new_empty(2**50)"))
    cause = crash(FULL.replace("DEVICE", repr(device)))
    found = {holder: round(size / MIB) for holder, size in (sizes(cause) - left_by_other_tests).items() if size > MIB}
    unnamed = {("weights", None): 4, ("gradients", None): 4, ("optimizer", None): 8, ("activations", None): 16}
    assert found == {("kept", "history"): 24, ("kept", "total"): 48, ("other", "data"): 32, **unnamed}
    assert "48 MiB kept in `total` (with its autograd graph)" in cause.observations[0]
    assert "24 MiB kept in `history` (6 tensors)" in cause.observations[0]


@needs_cuda
def test_a_real_device_side_assert(tmp_path):
    write(tmp_path, "import torch\nids = torch.tensor([9]).cuda()\ntorch.nn.Embedding(3, 2).cuda()(ids).cpu()")
    done, report = run(tmp_path, sys.executable, "train.py")
    assert (done.returncode, report["cause"]["crash_state"]["has_device_failed"]) == (1, True)
