"""`diagnose CHECKPOINT`, on files that torch and safetensors wrote."""

import argparse
import collections
import io
import os
import pickle
import random
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import firstfault
from diagnosis.helpers import OUT_OF_MEMORY, steps, traceback
from firstfault.render.words import headline
from firstfault.tools import results
from firstfault_engine.errors import InputError
from firstfault_engine.readers.checkpoints import contents
from firstfault_engine.readers.checkpoints.formats.floats import FORMATS, count_bad
from firstfault_engine.readers.checkpoints.formats.inert_pickle import load_inert
from firstfault_engine.readers.checkpoints.formats.layout import NotReadable
from firstfault_engine.readers.checkpoints.formats.scanning import scan_file

NAN, INF = float("nan"), float("inf")
WRITERS = {
    "model.safetensors": save_file,
    "model.pt": torch.save,
    "protocol4.pth.tar": lambda state, path: torch.save(state, path, pickle_protocol=4),
    "legacy.bin": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


def holding(value=0.5, dtype=torch.float32):
    tensor = torch.ones(6, 50)
    tensor[4, 7] = value
    return tensor.to(dtype)


def saved(path, state):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def bad_in(report):
    return {each.name: (each.nan, each.inf, each.beyond_fp16) for read in report.checkpoints for each in read.bad}


@pytest.mark.parametrize("name", FORMATS)
def test_the_counts_are_those_of_torch(name):
    dtype, form = getattr(torch, name), FORMATS[name]
    edges = torch.tensor([65504, 65519.99, 65520, 65280, 65536, INF, NAN, 0], dtype=torch.float64)
    noise = bytes(range(256)) * form.width + random.Random(0).randbytes(40_000)
    tensor = torch.cat([torch.frombuffer(bytearray(noise), dtype=dtype), edges.to(dtype), (-edges).to(dtype)])
    wide = tensor.double()
    beyond = wide.abs() >= 65520 if form.has_inf else torch.zeros_like(wide, dtype=torch.bool)
    expected = (wide.isnan(), wide.isinf(), beyond & wide.isfinite(), beyond & (wide < 0))
    assert count_bad(tensor.view(torch.uint8).numpy().tobytes(), form) == tuple(int(each.sum()) for each in expected)


@pytest.mark.parametrize("name", WRITERS)
def test_the_bad_tensors_are_named(tmp_path, name):
    state = {"a.weight": holding(), "ids": torch.full((9,), -1), "b.weight": holding(NAN, torch.bfloat16)}
    state |= {"c.weight": holding(-INF, torch.float16), "d.weight": holding(7e4), "empty": torch.ones(0, 3)}
    if name != "legacy.bin":
        state["e.weight"] = holding(NAN, torch.float8_e4m3fn)
    WRITERS[name](state, tmp_path / name)
    report = firstfault.diagnose([tmp_path / name])
    assert (report.verdict, report.cause.id) == ("failure", "checkpoint-not-finite")
    expected = {"b.weight": (1, 0, 0), "c.weight": (0, 1, 0), "d.weight": (0, 0, 1), "e.weight": (1, 0, 0)}
    assert bad_in(report) == {key: counts for key, counts in expected.items() if key in state}
    assert "`b.weight`" in report.cause.explanation


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file_gets_one_line(tmp_path, name):
    path = tmp_path / name
    WRITERS[name]({"weight": holding()}, path)
    whole = path.read_bytes()
    assert headline(firstfault.diagnose([path])) == "No NaN or Inf in what was saved"
    for length in (len(whole) - 1, len(whole) // 2, 70):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"{name} is cut short"):
            firstfault.diagnose([path])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS"),
        (b"<html>Not found</html>", "is neither"),
        (pickle.dumps(list(range(99))), "is neither"),
        (bytes(4096), "never written"),
    ],
)
def test_a_foreign_file_gets_one_line(tmp_path, data, words):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(InputError, match=words):
        firstfault.diagnose([tmp_path / "model.pt"])


def test_a_file_in_which_nothing_could_be_checked_is_not_called_clean(tmp_path):
    with pytest.raises(InputError, match="no tensor of floats"):
        firstfault.diagnose([saved(tmp_path / "model.pt", {"weight": holding(NAN).numpy()})])


Wide = collections.namedtuple("Wide", [f"field{number}" for number in range(70)])


@pytest.mark.parametrize("name", ["model.pt", "legacy.bin"])
def test_a_tensor_is_found_among_many_fields_and_on_another_tensor(tmp_path, name):
    tagged = holding()
    tagged.average = holding(NAN)
    WRITERS[name]({"wide": Wide(*range(69), holding(NAN)), "tagged": tagged}, tmp_path / name)
    assert list(bad_in(firstfault.diagnose([tmp_path / name]))) == ["wide.69", "tagged.average"]


@pytest.mark.parametrize("name", ["momentum_encoder.fc.weight", "opt_model.decoder.weight"])
def test_a_model_is_not_taken_for_its_optimizer(tmp_path, name):
    report = firstfault.diagnose([saved(tmp_path / "m.pt", {name: holding(NAN), "val_iou": holding(NAN)})])
    assert list(bad_in(report)) == [name] and "new optimizer" not in report.cause.fix[0]


def test_what_is_meant_is_no_fault(tmp_path):
    optimizer = {"state": {0: {"step": torch.tensor(1e6), "exp_avg_sq": holding(1e9)}}}
    model = {
        "attn.bias": torch.full((8, 8), -INF).triu(1),
        "attn.masked_bias": torch.tensor(-1e9),
        "observer.min_val": torch.full((4,), INF),
        "tokens_seen": torch.tensor(3e9),
        "fc.weight": holding(65504),
    }
    callbacks = {"ModelCheckpoint{'monitor': 'val'}": {"best_model_score": torch.tensor(INF)}}
    state = {"state_dict": model, "optimizer_states": [optimizer], "callbacks": callbacks, "best": torch.tensor(INF)}
    report = firstfault.diagnose([saved(tmp_path / "last.ckpt", state | {"args": argparse.Namespace(lr=INF)})])
    assert (report.verdict, report.warnings, report.checkpoints[0].tensors) == ("no-failure", [], 9)


def test_weights_beyond_fp16_are_only_a_warning(tmp_path):
    report = firstfault.diagnose([saved(tmp_path / "m.pt", {"score.weight": holding(-1e5, torch.bfloat16)})])
    assert (report.verdict, [each.id for each in report.warnings]) == ("no-failure", ["checkpoint-beyond-fp16"])


def test_an_optimizers_state_and_a_whole_model_are_read(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.state[model[0].bias]["exp_avg_sq"][0] = INF
    report = firstfault.diagnose([saved(tmp_path / "a.pt", {"net": model.state_dict(), "o": optimizer.state_dict()})])
    assert list(bad_in(report)) == ["o.state.1.exp_avg_sq"] and "new optimizer" in report.cause.fix[0]
    model[0].weight.data[0] = NAN
    for name in ("model.pt", "legacy.bin"):
        WRITERS[name](model, tmp_path / name)
        assert bad_in(firstfault.diagnose([tmp_path / name])) == {"0.weight": (2, 0, 0)}


def test_a_view_is_judged_by_its_own_values(tmp_path):
    base, tagged = holding(NAN), holding(NAN)
    tagged.note = "has an attribute"
    state = {"rows": base[:4], "columns": base[:, 8:], "turned": base.T[7:9], "repeated": base[4].expand(3, 50)}
    state |= {"tagged": tagged, "complex": torch.complex(holding(), holding(NAN))}
    report = firstfault.diagnose([saved(tmp_path / "m.pt", state)])
    assert bad_in(report) == dict.fromkeys(["turned", "repeated", "tagged", "complex"], (1, 0, 0))


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "model.safetensors"])
def test_a_pickles_code_is_never_run(tmp_path, name):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    WRITERS[name]({"extra": Marker(), "weight": holding(NAN)}, tmp_path / name)
    assert list(bad_in(firstfault.diagnose([tmp_path / name]))) == ["weight"]
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / name, weights_only=False)["extra"].close()
    assert (tmp_path / "ran").exists()


def test_sizes_and_depth_are_limited(tmp_path):
    with pytest.raises(NotReadable, match="too much"):
        load_inert(io.BytesIO(pickle.BINBYTES8 + (2**40).to_bytes(8, "little")))
    with zipfile.ZipFile(tmp_path / "deep.pt", "w") as archive:
        archive.writestr("deep/data.pkl", pickle.NONE + pickle.TUPLE1 * 5000 + pickle.STOP)
    with pytest.raises(InputError, match="too deeply"):
        firstfault.diagnose([tmp_path / "deep.pt"])


@pytest.mark.parametrize("name", WRITERS)
def test_damage_gives_a_reason_and_no_crash(tmp_path, name):
    path, chance = tmp_path / name, random.Random(0)
    WRITERS[name]({"a": torch.ones(2, 3), "b": torch.full((2,), NAN)}, path)
    whole, refused = path.read_bytes(), 0
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
        try:
            list(scan_file(path, lambda size: None))
        except (NotReadable, OSError):
            refused += 1
    assert refused > 50


def test_all_shards_are_read_and_a_missing_one_is_named(tmp_path):
    for number in (1, 2, 3):
        saved(tmp_path / f"model-0000{number}-of-00003.safetensors", {f"w{number}": holding(NAN if number == 3 else 1)})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {}}')
    assert list(bad_in(firstfault.diagnose([tmp_path]))) == list(bad_in(firstfault.diagnose([index]))) == ["w3"]
    os.remove(tmp_path / "model-00003-of-00003.safetensors")
    with pytest.raises(InputError, match=r"00003-of-00003\.safetensors is missing"):
        firstfault.diagnose([tmp_path])


LAYOUTS = [
    "checkpoint-{}/model.safetensors",
    "global_step{}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
    "epoch=0-step={}.ckpt",
    "model_{}.pth",
    "step_{}.pt",
]


def series(folder, layout, bad_from=90):
    for step in (10, 20, 90, 100):
        saved(folder / layout.format(step), {"weight": holding(NAN if step >= bad_from else 1)})
        if layout.startswith("checkpoint"):
            (folder / f"checkpoint-{step}/trainer_state.json").write_text('{"log_history": []}')
    return str(folder / layout.format(20).partition("/")[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_last_clean_one_is_found_and_older_ones_are_not_read(tmp_path, layout):
    clean = series(tmp_path / "out", layout)
    report = firstfault.diagnose([tmp_path / "out"])
    assert (report.cause.id, report.resume.checkpoint) == ("checkpoint-not-finite", clean)
    assert [each.state for each in report.checkpoints] == ["not-finite", "not-finite", "clean"]
    (tmp_path / "train.log").write_text(steps(1, 105) + traceback(OUT_OF_MEMORY))
    report = firstfault.diagnose([tmp_path / "train.log", tmp_path / "out"])
    assert [each.id for each in report.causes] == ["cuda-out-of-memory", "checkpoint-not-finite"]
    assert report.resume.checkpoint == clean


def test_checkpoints_alone_say_nothing_of_the_job_or_of_a_trainer_that_they_do_not_show(tmp_path):
    clean = series(tmp_path, "checkpoint-{}/model.pt")
    assert firstfault.diagnose([tmp_path]).resume.flag == f"--resume_from_checkpoint {clean}"
    for state in tmp_path.glob("*/trainer_state.json"):
        state.unlink()
    spoilt = firstfault.diagnose([tmp_path])
    assert (spoilt.resume.checkpoint, spoilt.resume.flag) == (clean, None)
    for report in (spoilt, firstfault.diagnose([clean])):
        told = results.diagnosis(report)
        assert (report.state, told.state, "· job " in told.brief) == (None, None, False)


def test_a_clean_one_needs_no_sound_loss_after_it(tmp_path):
    clean = series(tmp_path, "step_{}.pt")
    (tmp_path / "train.log").write_text(steps(1, 20) + "".join(f"step {n} loss nan\n" for n in range(21, 101)))
    report = firstfault.diagnose([tmp_path])
    assert (report.cause.id, report.resume.checkpoint) == ("nan-loss", clean)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_read(tmp_path):
    from torch.distributed import checkpoint

    for step, value in ((10, 1), (20, NAN)):
        state = {"model": {"a.weight": holding(), "b.weight": holding(value, torch.bfloat16)}, "step": step}
        checkpoint.save(state, checkpoint_id=tmp_path / f"step-{step}", no_dist=True)
    report = firstfault.diagnose([tmp_path])
    assert (bad_in(report), report.resume.step) == ({"model.b.weight": (1, 0, 0)}, 10)
    os.remove(tmp_path / "step-20/.metadata")
    assert firstfault.diagnose([tmp_path]).cause.id == "checkpoint-truncated"


def test_each_ranks_file_is_read(tmp_path):
    for rank in range(3):
        saved(tmp_path / f"model_rank{rank}.pt", {"weight": holding(NAN if rank == 1 else 1)})
    assert firstfault.diagnose([tmp_path]).verdict == "failure"


def test_a_cut_checkpoint_among_others_is_never_no_failure(tmp_path):
    series(tmp_path, "step_{}.pt", bad_from=999)
    os.truncate(tmp_path / "step_100.pt", 900)
    report = firstfault.diagnose([tmp_path])
    assert (report.cause.id, report.resume.step) == ("checkpoint-truncated", 90)
    (tmp_path / "train.log").write_text(steps(1, 100))
    assert firstfault.diagnose([tmp_path]).verdict == "inconclusive"


def test_beside_a_log_only_small_checkpoints_are_read_unasked(tmp_path, monkeypatch):
    saved(tmp_path / "features.pt", holding(NAN))
    (tmp_path / "train.log").write_text(steps(1, 105))
    assert firstfault.diagnose([tmp_path]).checkpoints == []
    series(tmp_path, "step_{}.pt")
    assert firstfault.diagnose([tmp_path]).verdict == "failure"
    monkeypatch.setattr(contents, "MAX_BYTES_BESIDE_LOG", 100)
    report = firstfault.diagnose([tmp_path])
    assert report.checkpoints == [] and "step_100.pt. Name one" in report.notes[-1]
    assert firstfault.diagnose([tmp_path / "train.log", tmp_path / "step_100.pt"]).verdict == "failure"
