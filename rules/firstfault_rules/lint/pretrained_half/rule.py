"""pretrained-half: a library's model that is known to outgrow fp16 runs in it."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import argument
from firstfault_engine.analysis.precision import LayerUse, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, Inapplicable, offered_as, require_torch
from firstfault_engine.model.findings import Fix, Offer
from firstfault_rules.lint._casts.bf16 import bf16_fix
from firstfault_rules.lint._casts.changes import Changes
from firstfault_rules.lint._casts.families import SDXL, Family, checkpoints_of, family_of
from firstfault_rules.lint._casts.removal import dtype_argument, remove_casts
from firstfault_rules.lint.pretrained_half.diffusion import (
    bare_vae_calls,
    casts_in_training,
    failing_part,
    is_chosen_for_vae,
    line_to_change,
)
from firstfault_rules.lint.pretrained_half.sdpa_models import has_sdpa

_BARE_VAE = "The activations of SDXL's VAE can outgrow fp16, which gives NaN. Upcast it, as diffusers' pipelines do."
_EAGER = "Eager attention computes its scores in fp16, where they overflow past 65,504 and become NaN in the softmax."


def check(context: Context) -> None:
    for own in bare_vae_calls(context):
        context.report(own, _BARE_VAE, context.precision(own.args[0]))
    for use in context.uses([]):
        if not use.name.startswith(("transformers.", "diffusers.")) or (precision := _precision(use)) is None:
            continue
        if use.called_at is None and context.module.path.stem.startswith("convert"):
            continue  # it is cast to be saved
        if use.name.startswith("diffusers."):
            _check_part(context, use, precision)
        elif not isinstance(call := context.node_at(use.made_at), ast.Call):
            continue
        elif family := family_of(context, use, call):
            _report_family(context, call, family, use, precision)
        elif (choice := argument(call, None, "attn_implementation")) and context.constants(choice) == ("eager",):
            context.report(choice, _EAGER, precision, _eager_fixes(context, use, call, choice, precision))
    for cast, dtype in casts_in_training(context):
        context.report(cast, _BARE_VAE, dtype)


def _check_part(context: Context, use: LayerUse, precision: Precision) -> None:
    place = line_to_change(use)
    maker = context.at(use.made_at.path) if context.module.path in (place.path, use.made_at.path) else None
    call = maker.node_at(use.made_at) if maker else None
    if maker and isinstance(call, ast.Call) and (family := failing_part(maker, use, call)):
        node = context.node_at(place if family is SDXL else use.made_at)
        if isinstance(node, ast.Call) and (node is call or not is_chosen_for_vae(context.module, node)):
            _report_family(context, node, family, use, precision)


def _precision(use: LayerUse) -> Precision | None:
    if autocast := use.weights.autocast:
        return use.weights._replace(dtype="fp16", origin=autocast)
    return use.weights if use.weights.dtype == "fp16" and not use.weights.is_assumed else None


def _report_family(context: Context, call: ast.Call, family: Family, use: LayerUse, precision: Precision) -> None:
    message = f"The activations of {family.name} can outgrow fp16, which gives wrong outputs or NaN."
    if family is SDXL:
        message += " Run it in fp32 outside autocast, or load `madebyollin/sdxl-vae-fp16-fix`."
    is_cast_on_loading = precision.origin is not None and precision.origin.place == use.made_at
    is_spared = bool(family.kept_in_fp32) and is_cast_on_loading
    if is_spared:
        message += f" Loading it this way keeps `{family.kept_in_fp32}` in fp32, which is mostly enough."
    fixes = _family_fixes(context, call, family, precision)
    context.report(call, message, precision, fixes, severity="hint" if is_spared else None)


def _family_fixes(context: Context, call: ast.Call, family: Family, precision: Precision) -> Iterator[Offer]:
    yield bf16_fix(context, precision)
    if family.kept_in_fp32:
        yield _cast_on_loading_fix(context, call, family, precision)


@offered_as("Let from_pretrained cast to fp16")
def _cast_on_loading_fix(context: Context, call: ast.Call, family: Family, precision: Precision) -> Fix:
    origin, changes = precision.origin, Changes(context)
    if origin is None or origin.kind != "module" or any(k.arg in ("dtype", "torch_dtype", None) for k in call.keywords):
        raise Inapplicable("the model is not cast after loading")
    cast, module = changes.spot(origin.place), context.module
    is_beside = cast.module is module and module.parent(cast.statement) is module.parent(module.statement_of(call))
    if not is_beside or not isinstance(cast.node, ast.Call) or not (call.args or call.keywords):
        raise FixUnavailable(f"the cast on {cast.where} may not always follow the loading")
    if isinstance(module.parent(cast.node), ast.IfExp) or dtype_argument(cast) is not None:
        raise FixUnavailable(f"the cast on {cast.where} is no plain `.half()` that always runs")
    last = call.keywords[-1].value if call.keywords else call.args[-1]
    if module.text.count(")", module.end(last), module.end(call)) > 1:
        raise FixUnavailable("the last argument of `from_pretrained` is in parentheses, so none can be added after it")
    rewrite = changes.rewrite(context, call)
    rewrite.replace(last, last, f", torch_dtype={rewrite.names.library('torch.float16')}")
    remove_casts(changes, [cast], is_optional=True, still_read=set(), keeps_models=True)
    title = f"Let from_pretrained cast to fp16 (it keeps `{family.kept_in_fp32}` in fp32, also when saved)"
    return Fix(id="keep-in-fp32", title=title, safety="unsafe", edits=changes.edits())


def _eager_fixes(
    context: Context, use: LayerUse, call: ast.Call, choice: ast.expr, precision: Precision
) -> Iterator[Offer]:
    yield _sdpa_fix(context, use, call, choice)
    yield bf16_fix(context, precision)


@offered_as("Select the model's SDPA attention")
def _sdpa_fix(context: Context, use: LayerUse, call: ast.Call, choice: ast.expr) -> Fix:
    if not isinstance(choice, ast.Constant):
        raise FixUnavailable("the implementation is chosen elsewhere")
    if re.search("attentions|head_mask", context.module.text):
        raise FixUnavailable("this file uses attention weights or a head mask, which only eager attention has")
    if argument(call, None, "trust_remote_code") or not has_sdpa(use.name, checkpoints_of(context, call)):
        raise FixUnavailable("this model is not known to have an SDPA implementation")
    require_torch(context, (2, 2), "SDPA in transformers")  # it refuses 2.1.0
    rewrite = Rewrite(DefUse(context), choice)
    rewrite.replace(choice, context.module.source(choice).replace("eager", "sdpa"))
    return Fix(
        id="attn-implementation", title="Select the model's SDPA attention", safety="unsafe", edits=rewrite.edits()
    )


RULE = Rule(
    name="pretrained-half",
    summary="A model from transformers or diffusers that is known to outgrow fp16 runs in it.",
    explanation="""\
Flags `from_pretrained` where the model then runs in fp16 and is a T5 or one of its kin (Flan-T5, mT5, UMT5, ByT5, \
LongT5, UL2), a Gemma 2 or 3, a GLM-4-0414 or a PLaMo 2. These were trained in bf16, and their activations can pass \
65,504. For any other model of transformers it flags `attn_implementation="eager"`, whose scores are computed in fp16.

Of diffusers it flags Stable Cascade's prior, Sana's text encoder, Z-Image's transformer, and SDXL's VAE. The SDXL \
pipelines upcast their VAE, so it is flagged only where your code or your own pipeline calls it, or under autocast, \
which undoes the upcast. \
A VAE from a path that is not known counts if an SDXL pipeline, or a UNet and a second text encoder, come from \
that path. So does that of a training script which is named for SDXL. The warning is where it is cast, or called under \
autocast, unless that dtype is a setting of its own.

The hazard is in an installed package, so every fix is on the caller's side: bf16; SDPA attention; or, for T5, \
letting `from_pretrained` do the cast, since it keeps the feed-forward output layer `wo` in fp32 and `.half()` does \
not. A T5 that is loaded that way gets a hint.

SDPA is written only for a model that is known to have it in transformers 4.46 and later, by its class or by the name \
under which its makers publish it. Other models, such as DeBERTa, raise when they are asked for it.""",
    bad="""\
import torch
from transformers import T5EncoderModel

model = T5EncoderModel.from_pretrained("my-t5").half()
result = model(torch.tensor([[1, 2, 3]])).last_hidden_state  # far from the fp32 result
""",
    good="""\
import torch
from transformers import T5EncoderModel

model = T5EncoderModel.from_pretrained("my-t5").bfloat16()
result = model(torch.tensor([[1, 2, 3]])).last_hidden_state
""",
    check=check,
    needs_16_bits=True,
    flags_set_up=True,
    needles=("from_pretrained", "pipeline", "vae"),
)
