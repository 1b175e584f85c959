"""Advice rests on what the log shows of its context, and not on words that merely occur in it."""

import pytest

from firstfault import diagnose_text
from firstfault_engine.readers.tracebacks.prose import prose_of

SITE = "/opt/env/lib/python3.11/site-packages"
RUNNER = (f"{SITE}/ignite/engine/engine.py", "run", "self._process(batch)")
STACK = "RuntimeError: stack expects each tensor to be equal size, but got [4, 2] at entry 0 and [3, 2] at entry 1"
REFUSES = "got an unexpected keyword argument"
UNSUPPORTED = ") is not supported. Currently, only the following modules are supported: `torch.nn.Linear`."


def traceback(error, *frames):
    frames = [("main.py", "<module>", "main()"), *frames]
    shown = "".join(f'  File "{path}", line 7, in {function}\n    {code}\n' for path, function, code in frames)
    return f"Traceback (most recent call last):\n{shown}{error}\n"


def own(code, error):
    return traceback(error, ("main.py", "main", code))


def advice(text, count=2):
    report = diagnose_text(f"{text}\n")
    return " ".join((report.cause.fix if report.cause else report.missing)[:count])


@pytest.mark.parametrize(
    "text",
    [
        "ValueError: Expected hidden_size 64, found 32",
        "ValueError: the norm expected hidden width 64",
        "ValueError: `self.logdir` is empty",
        "ValueError: no refresh while offline mode is enabled",
        "ValueError: The fast option is mutually exclusive with the safe one",
        "RuntimeError: 431 request header too large",
    ],
)
def test_like_words_are_not_a_known_message(text):
    assert diagnose_text(f"{text}\n").cause.id == "unknown-exception"


def test_only_a_collator_confirms_that_a_batch_could_not_be_stacked():
    collator = (f"{SITE}/torch/utils/data/_utils/collate.py", "collate_tensor_fn", "return torch.stack(batch, 0)")
    in_model = own("heads = torch.stack(outputs)", STACK)
    causes = [diagnose_text(text).cause for text in (traceback(STACK, collator), f"{STACK}\n", in_model)]
    assert [(cause.id, cause.confidence) for cause in causes] == [
        ("collate-size-mismatch", "confirmed"),
        ("collate-size-mismatch", "likely"),
        ("cat-size-mismatch", "likely"),
    ]
    assert "collate_fn" not in advice(in_model, 4)


@pytest.mark.parametrize(
    ("message", "prose"),
    [
        ("left over: [{'id': 3, 'requires_grad': True, 'shape': (4,)}] of them", "left over:  of them"),
        ("left over: ['cuda', 'dtype', 'ba", "left over: "),
        ("code 400 - {'error': {'message': 'tools are not supported'}}", "code 400 - tools are not supported"),
        ("got <data.NanSampler object at 0x7f01>", "got "),
        ("refused /runs/backward/half.ckpt today", "refused /x.ckpt today"),
        ("sizes [2, 3] and/or {4}", "sizes [2, 3] and/or {4}"),
    ],
)
def test_quoted_data_is_no_part_of_a_messages_words(message, prose):
    assert prose_of(message) == prose


@pytest.mark.parametrize(
    ("text", "absent"),
    [
        ("RuntimeError: left over: [{'id': 3, 'requires_grad': True}]", "grad_fn"),
        (own("check(groups)", "ValueError: the samples are in two groups"), "Open the file"),
        ("TypeError: 'Batch' object does not support indexing", "This version"),
        ("ValueError: The rate is off. Check that it is above zero", "printed above"),
        ("RuntimeError: Requires distributed package to be available", "pip install distributed"),
        (
            "RuntimeError: one of the variables needed for gradient computation has been modified by an inplace "
            "operation: [torch.LongTensor [9]] is at version 1; expected version 0 instead.",
            "optimizer.step",
        ),
        (own("net.load_state_dict(torch.load(paths['best']))", "KeyError: 'best'"), "checkpoint.keys"),
        (own("a, b = env.reset()", "ValueError: too many values to unpack (expected 2)"), ".shape"),
        (own("h, w = image.size()", "ValueError: too many values to unpack (expected 2)"), "a release has changed"),
        (f"ImportError: cannot import name 'LoraConfig' from 'peft' ({SITE}/peft/__init__.py)", "Rename"),
    ],
)
def test_advice_for_another_job_is_not_given(text, absent):
    assert absent not in advice(text, 4)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (own("rows = read_rows(path)", "ValueError: the samples are in two groups"), "Open the file"),
        (
            traceback(
                "TypeError: __init__() takes 1 positional argument but 3 were given",
                RUNNER,
                ("main.py", "__init__", "super().__init__(model, loader)"),
            ),
            "base class that has changed, probably in ignite",
        ),
        (
            traceback(
                "AttributeError: 'Loop' object has no attribute '_tally'", RUNNER, ("main.py", "step", "self._tally(x)")
            ),
            "base class that has changed, probably in ignite",
        ),
        (own("save(net.module)", "AttributeError: 'Net' object has no attribute 'module'"), "not wrapped"),
        ("AttributeError: 'RandomSampler' object has no attribute 'set_epoch'", "DistributedSampler"),
        (
            "ValueError: hook must be an instance of hooks.Hook, but got <Mine object at 0x7f>",
            "subclass of `hooks.Hook`",
        ),
        ("TypeError: Mine is not a Module subclass", "subclass of `Module`"),
        ("ValueError: `warmup_steps` must be an integer, got '5'", "wrong type: give `warmup_steps`"),
        ("RuntimeError: The index was written by a newer version of faiss", "version of faiss that wrote"),
        (
            "RuntimeError: The cache is stale. If you changed the data, delete the cache folder.",
            "If you changed the data",
        ),
        (
            "ImportError: cannot import name 'Engine' from 'vllm' (/home/a/vllm/vllm/__init__.py)",
            "tree in /home/a/vllm,",
        ),
        ("ImportError: cannot import name 'LoraConfig' from 'peft'", "Rename any file"),
        ("ImportError: cannot import name 'OurOwnPipeline' from 'diffusers'", "modified diffusers"),
        (own("a, b = env.reset()", "ValueError: too many values to unpack (expected 2)"), "`env.reset()` returns"),
        (own("net.head.load_state_dict(state['head'])", "KeyError: 'head'"), "checkpoint.keys"),
        (
            "k.c:3: error: no such type\nk.c:9: error: too late\nRuntimeError: It broke. See the errors above",
            "such type",
        ),
        ("RuntimeError: A worker died. Check the output above for the reason", "whole output"),
        (
            own("LoraConfig(lora_alfa=4)", f"TypeError: LoraConfig.__init__() {REFUSES} 'lora_alfa'"),
            "`lora_alpha`",
        ),
        (
            own("get_peft_model(m, c)", "ValueError: Target module Block(\n" + "  (fc): Linear()\n" * 90 + UNSUPPORTED),
            "Linear layers inside",
        ),
    ],
)
def test_the_evidence_in_the_log_chooses_the_advice(text, wanted):
    assert wanted in advice(text)


@pytest.mark.parametrize(
    ("damaged", "clean"),
    [
        ("ModuleNotFoundError: No module named \u201cyaml\u201d", "ModuleNotFoundError: No module named 'yaml'"),
        (
            'AttributeError: "Net" object has no attribute "head"',
            "AttributeError: 'Net' object has no attribute 'head'",
        ),
        (
            "Attribute error 'Net' object has no attribute 'head'",
            "AttributeError: 'Net' object has no attribute 'head'",
        ),
        ("RuntimeError: Plugin failed: No module named 'yaml'", "ModuleNotFoundError: No module named 'yaml'"),
        (
            "RuntimeError: Failed to import a.b because of the following error (look up to see its traceback):\n"
            "cannot import name 'DynamicCache' from 'peft'",
            "ImportError: cannot import name 'DynamicCache' from 'peft'",
        ),
    ],
)
def test_a_requoted_or_wrapped_error_gets_the_advice_of_the_plain_one(damaged, clean):
    first, second = (diagnose_text(f"{text}\n").cause for text in (damaged, clean))
    assert (first.id, first.error, first.fix) == (second.id, second.error, second.fix)


def test_two_installed_packages_that_do_not_fit_are_both_named():
    asker = (f"{SITE}/voxelkit/io.py", "<module>", "reader = meshlib._open_fast")
    text = advice(traceback("AttributeError: module 'meshlib' has no attribute '_open_fast'", asker))
    assert "Upgrade voxelkit" in text
    assert "install the meshlib version" in text


@pytest.mark.parametrize(
    ("text", "verify"),
    [
        ("'torchrun' is not recognized as an internal or external command,", "where.exe torchrun"),
        ("torchrun : The term 'torchrun' is not recognized as the name of a cmdlet, function,", "where.exe torchrun"),
        ("job.sh: line 3: torchrun: command not found", "command -v torchrun"),
    ],
)
def test_a_missing_program_is_looked_up_in_the_shell_that_missed_it(text, verify):
    assert diagnose_text(f"{text}\n").cause.verify == verify
