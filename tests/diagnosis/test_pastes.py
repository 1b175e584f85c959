"""An error as people paste it: retyped, cut, without its frames, or with their own notes below."""

import pytest

from firstfault import diagnose_text

NO_CUDA = "Torch not compiled with CUDA enabled"
FRAME = '  File "/v/lib/python3.11/site-packages/peft/model.py", line 9, in load\n    build(depth=2)\n'


def first_two(text):
    report = diagnose_text(f"{text}\n")
    return " ".join((report.cause.fix if report.cause else report.missing)[:2])


@pytest.mark.parametrize(
    "below",
    ["", "torch==2.1.0\nwin10\ngtx 1080TI", "Please check your installation.", "Does anyone know why?", "Name: torch"],
)
@pytest.mark.parametrize("above", ["", "Loading the model\n", "Error occurred when executing KSampler:\n\n"])
def test_a_known_message_needs_no_type_and_may_have_notes_below(above, below):
    assert diagnose_text(f"{above}{NO_CUDA}\n{below}\n").cause.id == "torch-without-cuda"


@pytest.mark.parametrize(
    "text",
    [
        f"{NO_CUDA}\nstep 1 loss 2.0\nstep 2 loss 1.9",
        f"{NO_CUDA}\nUsing the CPU",
        f"WARNING: {NO_CUDA}",
        f"{NO_CUDA}, falling back to the CPU",
        "Checking the table for NaN values",
        "Value error: 0.12",
        "torch==2.1.0\npython 3.10",
        "Found 0 corrupt images",
        "Filling the gaps with NaN",
        "0 missing keys",
    ],
)
def test_words_that_end_no_job_are_no_failure(text):
    assert not diagnose_text(f"{text}\n").shows_trouble


@pytest.mark.parametrize(
    "text",
    [
        "grad_norm: nan",
        "loss becomes nan after 100 steps",
        "[nan, nan, nan]",
        "[Errno 21] Is a directory: 'out'",
        "'fp7' is not a valid recipe",
        "NCCL error in: NCCLUtils.hpp:317, unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "!!! Exception during processing !!! no luck\nPrompt executed in 3.2 seconds",
        f"step 1 loss 2.0\nstep 2 loss 1.9\n{NO_CUDA}",
    ],
)
def test_a_text_that_ends_in_trouble_is_no_all_clear(text):
    assert diagnose_text(f"{text}\n").shows_trouble


def test_a_job_that_exits_0_has_survived_a_known_message():
    assert diagnose_text(f"{NO_CUDA}\n", exit_code=0).verdict == "no-failure"


def test_an_unknown_error_above_a_list_of_versions_gets_its_own_advice():
    text = "ERROR: The cache is stale! Consider removing the cache folder.\n\npython 3.7\ncuda 11.3"
    assert diagnose_text(text).verdict == "inconclusive"
    assert "advises" in first_two(text)


@pytest.mark.parametrize(
    ("pasted", "clean"),
    [
        ("KeyError: \u2018depth\u2019", "KeyError: 'depth'"),
        ("TypeError: Net.init() takes 1 positional argument", "TypeError: Net.__init__() takes 1 positional argument"),
        ("Runtime Error: CUDA out of memory", "RuntimeError: CUDA out of memory"),
        ("valueerror: the heads are unequal", "ValueError: the heads are unequal"),
        ("Uncaught exception: <class 'ValueError'> --> the heads are unequal", "ValueError: the heads are unequal"),
        (f"{FRAME}Runtime Error: no luck", f"{FRAME}RuntimeError: no luck"),
        (FRAME[FRAME.index("ckages") :] + "ValueError: no luck", f"{FRAME}ValueError: no luck"),
        (FRAME.replace("load\n   ", "load") + "ValueError: no luck", f"{FRAME}ValueError: no luck"),
    ],
)
def test_a_damaged_paste_gives_the_result_of_the_clean_text(pasted, clean):
    damaged, whole = (diagnose_text(f"{text}\n").cause for text in (pasted, clean))
    assert (damaged.id, damaged.error) == (whole.id, whole.error)
    places = [each.library_location and each.library_location.code for each in (damaged, whole)]
    assert places[0] == places[1]


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("cuda out of memory", "cuda-out-of-memory"),
        ("RuntimeError: output with shape [2] doesnt match the broadcast shape [3]", "broadcast-mismatch"),
        ("AssertionError: torch not compiled with cuda enabled", "torch-without-cuda"),
    ],
)
def test_a_retyped_message_is_only_likely(text, entry):
    cause = diagnose_text(f"{text}\n").cause
    assert (cause.id, cause.confidence) == (entry, "likely")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("KeyError: 'layers.3.mlp.up_proj.qweight'", "quantized checkpoint"),
        ("KeyError: 'base_model.model.q_proj.lora_A.weight'", "Merge the LoRA"),
        ("KeyError: 'eval_loss'", "label_names"),
        ("KeyError: 'qwen2'", "-U transformers"),
        ("Can't get attribute 'C9' on <module 'models.common' from 'models/common.py'>", "version that saved"),
        ("AttributeError: Can't get attribute 'Net' on <module '__main__'>", "Define or import `Net`"),
        ("NotImplementedError: cannot instantiate 'PosixPath' on your system", "pathlib.PurePosixPath"),
        ("RuntimeError: src/indice.cu 124\ncuda execution failed with error 2", "batch size"),
        ("RuntimeError: CUDA error: 209", "new GPU"),
        ("RuntimeError: NCCL error", "set_device"),
        ("openai.InternalServerError: Error code: 502", "no_proxy"),
        ("openai.NotFoundError: Error code: 404 - no such model", "/v1/models"),
        ("RuntimeError: Expected input to have the same device as weight; but device 1 does not equal 0", "one GPU"),
        ("StopIteration: Caught StopIteration in replica 0 on device 0.", "one GPU"),
        ("TypeError: 'NoneType' object is not subscriptable", "upgrade that library"),
        ("NotImplementedError: Unsloth: this model is not yet implemented!", "upgrade unsloth"),
        ("x.py:9: RuntimeWarning: invalid value encountered in cast\n  image = pixels.astype(np.uint8)", "VAE"),
        ("{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.01}", "bf16"),
        ("WARNING: non-finite loss, ending training tensor([nan, nan])", "learning rate"),
    ],
)
def test_with_no_frames_the_message_chooses_the_advice(text, advice):
    assert advice in first_two(text)
