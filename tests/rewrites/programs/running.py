"""Runs a project's scripts in this process, and notes what they do."""

import contextlib
import io
import linecache
import logging
import os
import runpy
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from rewrites.programs.cuda import simulated_cuda
from rewrites.programs.projects import definitions_in

MASK = torch.arange(5) < torch.tensor([[5], [3]])


class Outcome(NamedTuple):
    error: str | None
    saved: dict[str, str]  # the dtype of each tensor that the script wrote, by file and key


def outcome_of(run, folder, scratch):
    """The script works in `scratch`, and what it saves there is removed."""
    error = None
    device = simulated_cuda(folder) if run.on_cuda else contextlib.nullcontext()
    with _isolated(folder, scratch), mock.patch("sys.argv", [run.script, *run.arguments]):
        try:
            with device:
                runpy.run_path(str(folder / run.script), run_name="__main__")
        except (Exception, SystemExit) as raised:
            error = _described(raised)
        saved = {}
        for path in [*scratch.glob("*.*"), *scratch.glob("*/*.safetensors")]:
            saved |= _dtypes(_loaded(path), str(path.relative_to(scratch)))
            path.unlink()
    return Outcome(error, saved)


def results_of(path, scratch):
    """For fp32 and float64: the output, gradients and state of the file's `Model`, or the error that it raises."""
    results = {}
    with _isolated(path.parent, scratch):
        for dtype in (torch.float32, torch.float64):
            torch.default_generator.manual_seed(0)
            try:
                model = _model_in(path).to(dtype).eval()
                x = torch.randn(2, 5, 12, dtype=dtype, requires_grad=True)
                out = model(x, MASK)
                (out * torch.linspace(1, 2, 120).view(2, 5, 12)).sum().backward()
            except Exception as raised:
                results[dtype] = _described(raised)
            else:
                leaves = [("x", x), *model.named_parameters()]
                gradients = {f"{name}.grad": each.grad for name, each in leaves if each.grad is not None}
                results[dtype] = {"output": out.detach(), **gradients, **model.state_dict()}
    return results


def builds_mask_as_large_as_scores(before, after, scratch):
    """Whether SDPA gets such a mask, although the old code masked its scores with nothing as large."""
    seen = []
    for path in (before, after):
        with _isolated(path.parent, scratch), _Masks() as masks:
            _model_in(path)(torch.randn(2, 5, 12), MASK)
        seen.append(masks)
    return seen[1].full_mask > seen[0].largest_operand


class _Masks(TorchFunctionMode):
    """Notes sizes, in stored elements."""

    full_mask = 0
    largest_operand = 0  # the smaller side of a sum or a fill

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and kwargs.get("attn_mask") is not None:
            (query, key, *_), size = args, _stored(kwargs["attn_mask"])
            if query[..., 0, 0].numel() >= 6 and size >= query[..., 0].numel() * key.size(-2):  # batch and heads
                self.full_mask = size
        elif func.__name__.rstrip("_") in ("add", "masked_fill", "where"):
            sizes = sorted(_stored(each) for each in args if isinstance(each, torch.Tensor))
            self.largest_operand = max([self.largest_operand, *sizes[:-1]])
        return func(*args, **kwargs)


def _stored(tensor):
    return min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())


def _model_in(path):
    """A new `Model`, without running the script that may follow its class."""
    definitions = path.with_name("definitions.py")
    definitions.write_text(definitions_in(path.read_text()))
    return runpy.run_path(str(definitions))["Model"]()


@contextlib.contextmanager
def _isolated(folder, scratch):
    previous = os.getcwd()
    own = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    with (
        mock.patch.dict(os.environ, own, clear=True),  # transformers 4 leaves an earlier Trainer's precision there
        mock.patch("sys.path", [str(folder), *sys.path]),
        mock.patch("sys.dont_write_bytecode", True),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        os.chdir(scratch)
        logging.disable()
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            os.chdir(previous)
            logging.disable(logging.NOTSET)
            torch.set_default_dtype(torch.float32)
            for name in ("main", "model", "nets", "nets.model", "utils"):
                sys.modules.pop(name, None)
            linecache.clearcache()


def _described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _loaded(path):
    if path.suffix == ".bin":
        return np.empty(0, f"V{path.stat().st_size}")  # raw bytes, whose number stands for their dtype
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".npz":
        return dict(np.load(path))
    return safetensors.torch.load_file(path) if path.suffix == ".safetensors" else torch.load(path)


def _dtypes(value, name):
    if isinstance(value, dict):
        return {key: dtype for part in value for key, dtype in _dtypes(value[part], f"{name}:{part}").items()}
    return {name: str(value.dtype).removeprefix("torch.")} if hasattr(value, "dtype") else {}
