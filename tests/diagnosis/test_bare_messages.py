"""An error that is pasted or printed without its traceback is still an error."""

import pytest

from firstfault import diagnose_text

FRAMES = """\
  File "/opt/app/execution.py", line 151, in execute
    output = run(node)
  File "/opt/app/nodes.py", line 43, in encode
    tokens = clip.tokenize(text)
"""


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("No module named 'triton'", "ModuleNotFoundError"),
        ("Loading the model...\nmodule 'torch' has no attribute 'float8_e4m3fn'", "AttributeError"),
        ("cannot import name 'fetch' from 'hub'", "ImportError"),
        ("build() got an unexpected keyword argument 'depth'", "TypeError"),
        (" [core.py:712] ValueError: expected 448, got 384", "ValueError"),
        ("2026-05-01 10:00:00 | ERROR | stderr | ValueError: something odd", "ValueError"),
        ("AssertionError\nassert a == b", "AssertionError"),
        ("Assertion Error\nassert a == b", "AssertionError"),
        ("2026-05-01 10:00:00 ValueError: no pipeline is linked to it", "ValueError"),
        ('torch._dynamo.exc.Unsupported: hasattr\nSet TORCH_LOGS="+dynamo" for more information', "Unsupported"),
        ("[rank0]: AssertionError", "AssertionError"),
    ],
)
def test_a_message_alone_is_read_as_its_exception(text, error):
    assert diagnose_text(f"{text}\n").cause.error.startswith(error)


@pytest.mark.parametrize("frames", [FRAMES, FRAMES.replace("  ", "") + "^^^^^^^^^\n"], ids=["indented", "flat"])
def test_frames_that_follow_their_message_give_its_place(frames):
    log = f"Error occurred when executing Encode:\n\n'NoneType' object has no attribute 'tokenize'\n\n{frames}"
    cause = diagnose_text(log).cause
    assert (cause.id, cause.location.line) == ("unexpected-none", 43)


@pytest.mark.parametrize(
    "text",
    [
        "assert (boxes[:, 2:] >= boxes[:, :2]).all()",
        "Error occurred when executing Sampler: 0",
        "The voice pack was not found",
        "Sizes must match\nhow do I fix it?",
    ],
)
def test_last_words_that_name_trouble_are_no_all_clear(text):
    report = diagnose_text(f"{text}\n")
    assert (report.verdict, report.stops_at) == ("inconclusive", None)


@pytest.mark.parametrize(
    "text",
    [
        "No module named 'apex'\nstep 1 loss 2.0\nstep 2 loss 1.9",
        "No module named 'xformers'. Proceeding without it.",
        "WARNING: No module named 'apex'",
        "No module named 'apex'\nLoading the data",
        "All done, 0 errors",
        "Finished without error",
        "mean abs error: 0.3",
        "Writing to logs/error.txt",
        f"Where am I?\nhere\n{FRAMES}Loading the data",
    ],
)
def test_words_that_end_no_job_are_left_alone(text):
    assert not diagnose_text(f"{text}\n").shows_trouble


def test_a_job_that_exits_0_has_survived_its_last_words():
    assert diagnose_text("No module named 'apex'\n", exit_code=0).verdict == "no-failure"
