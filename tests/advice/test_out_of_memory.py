"""One message, four different troubles: told apart by its numbers and by where it was raised."""

import pytest

import firstfault
from advice.helpers import cause_of, traceback_of


def out_of_memory(wanted=2.0, free=1.0, process=38.9, allocated=38.0, cached=0.3):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted:.2f} GiB. GPU 0 has a total capacity "
        f"of 40.00 GiB of which {free:.2f} GiB is free. Including non-PyTorch memory, this process has {process:.2f} "
        f"GiB memory in use. Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, and {cached:.2f} GiB "
        "is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
    )


def older_wording(allocated, reserved):
    return (
        "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 40.00 GiB total capacity; "
        f"{allocated:.2f} GiB already allocated; 512.00 MiB free; {reserved:.2f} GiB reserved in total by PyTorch)"
    )


@pytest.mark.parametrize(
    ("message", "explained", "first_fix"),
    [
        (out_of_memory(), "take 38.00 GiB of 40.00 GiB", "smaller batch"),
        (out_of_memory(allocated=29, cached=9.3), "fragmented", "expandable_segments"),
        (out_of_memory(process=9, allocated=8), "Other processes hold about 30.00 GiB", "nvidia-smi"),
        (out_of_memory(wanted=310), "larger than the whole GPU", "shapes"),
        (older_wording(allocated=38, reserved=38.4), "take 38.00 GiB", "smaller batch"),
        (older_wording(allocated=28, reserved=38.4), "fragmented", "max_split_size_mb"),
        (older_wording(allocated=5, reserved=5.2), "Other processes", "nvidia-smi"),
    ],
)
def test_the_numbers_choose_the_first_fix(message, explained, first_fix):
    cause = cause_of(traceback_of(message, "forward"))
    assert explained in cause.explanation
    assert first_fix in cause.fix[0]


def test_the_allocator_from_before_expandable_segments_is_never_given_them():
    assert "expandable" not in " ".join(cause_of(traceback_of(older_wording(allocated=28, reserved=38.4))).fix)


@pytest.mark.parametrize("cached", [0.3, 7])
def test_more_free_memory_than_was_wanted_is_explained(cached):
    message = out_of_memory(wanted=7, free=8, process=31.9, allocated=31 - cached, cached=cached)
    explanation = cause_of(traceback_of(message)).explanation
    assert "8.00 GiB shown as free was measured after the failure" in explanation
    assert "with 8.00 GiB free" not in explanation


def test_a_full_gpu_gets_no_advice_about_fragments_or_other_processes():
    fixes = " ".join(cause_of(traceback_of(out_of_memory(), "forward")).fix)
    assert "expandable_segments" not in fixes
    assert "other process" not in fixes


@pytest.mark.parametrize("function", ["from_pretrained", "_apply", "_init_group"])
def test_a_model_that_does_not_fit_is_not_told_to_shrink_its_batch(function):
    cause = cause_of(traceback_of(out_of_memory(), function))
    assert cause.fix
    assert "batch" not in " ".join(cause.fix)


def test_evaluation_is_told_to_shrink_its_own_batch():
    log = "$ python run.py --batch_size 8 --eval_batch_size 64\n" + traceback_of(out_of_memory(), "train", "evaluate")
    assert "--eval_batch_size 64 → 32" in cause_of(log).fix[0]


def test_an_allocator_option_that_is_set_is_not_advised_again():
    log = "+ export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n"
    cause = cause_of(log + traceback_of(out_of_memory(allocated=29, cached=9.3)))
    assert "expandable_segments" not in " ".join(cause.fix)


@pytest.mark.parametrize(
    ("log", "request_"),
    [
        ("#SBATCH --mem=64G\nslurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "--mem 64G → 128G"),
        ("=>> PBS: job killed: mem 9000000kb exceeded limit 8388608kb", "-l select"),
        ("Sender: LSF System\nTERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", "rusage"),
        ("Reason: OOMKilled", "resources.limits.memory"),
    ],
)
def test_host_memory_is_requested_in_the_schedulers_own_terms(log, request_):
    assert request_ in cause_of(f"{log}\n").fix[0]


@pytest.mark.parametrize(
    ("before", "path", "option"),
    [
        ("", r"C:\Users\me\train.py", "max_split_size_mb"),
        ("", r"\\server\share\train.py", "max_split_size_mb"),
        ("OS: Microsoft Windows 11 Pro\n", "train.py", "max_split_size_mb"),
        ("PS C:\\Users\\me> wsl python train.py\n", "/mnt/c/Users/me/train.py", "expandable_segments"),
    ],
)
def test_windows_has_no_expandable_segments(before, path, option):
    log = traceback_of(out_of_memory(allocated=29, cached=9.3)).replace("/workspace/train.py", path)
    assert option in cause_of(before + log).fix[0]


def test_inference_is_told_to_keep_no_activations():
    log = traceback_of(out_of_memory(), "forward").replace("train.py", "inference.py")
    assert "no_grad" in cause_of(log).fix[0]


@pytest.mark.parametrize(("wanted", "is_blamed"), [(16, True), (1.5, False)])
def test_attention_is_blamed_only_for_a_large_matrix(wanted, is_blamed):
    log = traceback_of(out_of_memory(wanted=wanted), "forward").replace("run()", "attn = q @ k.mT")
    assert ("scaled_dot_product_attention" in cause_of(log).fix[0]) == is_blamed


def test_a_guess_at_other_processes_does_not_lead_where_one_tensor_is_larger():
    cause = firstfault.diagnose_text(
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB (GPU 0; 11.00 GiB total capacity; "
        "4.10 GiB already allocated; 3.20 GiB free; 4.30 GiB reserved in total by PyTorch)\n"
    ).cause
    assert ("batch" in cause.fix[0], "resolution" in cause.fix[1]) == (True, True)
