"""Tells whether the part of a diffusers model that fails in fp16 is the one that runs in it."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.flow.entry_points import callers_of
from firstfault_engine.analysis.module import Module, argument, last_name
from firstfault_engine.analysis.precision import LayerUse, Place, Precision
from firstfault_engine.analysis.rule import Context
from firstfault_rules.lint._casts.families import SDXL, Family, checkpoints_of, family_of

_SDXL_PIPELINE = re.compile(r"(?:StableDiffusion|SD)XL\w*Pipeline")
_SDXL_CODE = re.compile(r"(?i)sd_?xl|diffusion_?xl")
_UPCASTS = re.compile(r"upcast|float32|\.float\(\)|bfloat16")
_SAFE_VAE = re.compile(r"fp16[-_]fix|AutoencoderTiny")
_CASTS = ("to", "float", "bfloat16", "type")


def failing_part(context: Context, use: LayerUse, call: ast.Call) -> Family | None:
    family = family_of(context, use, call) or (SDXL if _is_beside_sdxl(context, call) else None)
    if family is None:
        return None
    module, is_autocast = context.module, use.weights.autocast is not None
    if "Pipeline" in use.name:
        if argument(call, None, family.part) or _is_changed(module, family.part, is_autocast):
            return None
        if family is not SDXL:
            return family
        # The pipeline upcasts its VAE, but only for its own call, and autocast undoes that.
        is_decoded = is_autocast and not re.search(r"""["']latent["']""", module.text)
        return family if is_decoded or _calls_its_vae(context, use) else None
    subfolder = argument(call, None, "subfolder")
    is_part = (
        context.constants(subfolder) == (family.part,) if subfolder else family is not SDXL or "Autoenc" in use.name
    )
    if family is SDXL and (
        (use.called_at is None and _may_go_to_pipeline(context)) or (_upcasts_by_hand(module) and not is_autocast)
    ):
        return None
    return family if is_part else None


def line_to_change(use: LayerUse) -> Place:
    """Returns where a VAE is put into fp16: its call under autocast, or else its cast."""
    origin = use.weights.origin
    if use.weights.autocast:
        return use.called_at or use.made_at
    return origin.place if origin and origin.kind == "module" and "Pipeline" not in use.name else use.made_at


def is_chosen_for_vae(module: Module, cast: ast.Call) -> bool:
    """Whether a cast hangs on a setting of the VAE's own, or the file knows of a VAE that stays finite."""
    tests = (outer.test for outer in module.ancestors(cast) if isinstance(outer, ast.If))
    settings = (*tests, *filter(None, [argument(cast, 1, "dtype")]))
    return any("vae" in module.source(each).lower() for each in settings) or _SAFE_VAE.search(module.text) is not None


def casts_in_training(context: Context) -> Iterator[tuple[ast.Call, Precision]]:
    """Yields the casts of the VAE, from wherever it comes, in a trainer that is named for SDXL or run by one."""
    module, def_use = context.module, DefUse(context)
    if "vae.encode(" not in module.text or "backward(" not in module.text or _upcasts_by_hand(module):
        return
    for cast in module.calls("to"):
        dtype, function = argument(cast, 1, "dtype"), module.function_of(cast)
        if dtype is None or last_name(getattr(cast.func, "value", cast)) != "vae" or is_chosen_for_vae(module, cast):
            continue
        if _is_not_in_force(module, cast):
            continue
        scripts = (module.path, *(place.path for place in (context.callers(function) if function else ())))
        if any(_SDXL_CODE.search(script.stem) for script in scripts):
            # A run that has cast it under one setting passes over the cast under the other.
            bindings = def_use.bindings(dtype) if isinstance(dtype, ast.Name) else ()
            reads = [dtype, *(use for binding in bindings for use in binding.uses)]
            yield from ((cast, each) for each in map(context.precision, reads) if each.dtype == "fp16")


def _is_not_in_force(module: Module, cast: ast.Call) -> bool:
    """Whether the function that casts the VAE has done its encoding by then, or casts it back to fp32 first."""
    function = module.function_of(cast)
    calls = (call for call in module.calls("encode", "to", "float") if module.function_of(call) is function)
    of_vae = [call for call in calls if last_name(getattr(call.func, "value", call)) == "vae"]
    encodes = [call.lineno for call in of_vae if last_name(call) == "encode"]
    if encodes and max(encodes) < cast.lineno:
        return True
    return any(
        cast.lineno < call.lineno < min(encodes, default=0)
        and _UPCASTS.search(module.source(call))
        and not any(isinstance(outer, ast.If) for outer in module.ancestors(call))
        for call in of_vae
    )


def bare_vae_calls(context: Context) -> Iterator[ast.Call]:
    """Yields the calls of the VAE in the project's own SDXL pipeline, where neither the method nor a caller upcasts."""
    module = context.module
    for call in module.calls("encode", "decode") if "XL" in module.text else ():
        owner, method = module.class_of(call), module.function_of(call)
        if owner is None or method is None or not call.args or not module.source(call).startswith("self.vae."):
            continue
        is_sdxl = any(_SDXL_PIPELINE.search(name) for name in (owner.name, *map(last_name, owner.bases)))
        if not is_sdxl or any(_UPCASTS.search(module.source(each)) for each in (method, *callers_of(module, method))):
            continue
        if not any(_SAFE_VAE.search(each.text) for each in filter(None, map(context.module_at, context.files_on_runs))):
            yield call


def _is_beside_sdxl(context: Context, call: ast.Call) -> bool:
    """Whether a VAE's path is unknown, and the other parts that are loaded from it show it to be SDXL."""
    path = argument(call, 0, "pretrained_model_name_or_path")
    is_whole = "StableDiffusionXL" in context.module.source(call.func)
    if path is None or not (is_whole or argument(call, None, "subfolder")) or any(checkpoints_of(context, call)):
        return False
    others = [each for each in context.module.calls("from_pretrained") if each.args]
    loaded = " ".join(ast.unparse(each) for each in others if ast.dump(each.args[0]) == ast.dump(path))
    return "StableDiffusionXL" in loaded or ("'unet'" in loaded and "'text_encoder_2'" in loaded)


def _is_changed(module: Module, part: str, is_autocast: bool) -> bool:
    """Whether the file replaces a pipeline's part, or gives it a dtype of its own where that counts."""
    for node in module.nodes(ast.Attribute):
        is_cast = node.attr in _CASTS and last_name(node.value) == part and not is_autocast
        is_stored = node.attr == part and isinstance(node.ctx, ast.Store)
        given = getattr(module.statement_of(node), "value", None) if is_stored else None
        if is_cast or (is_stored and not (isinstance(given, ast.Attribute) and given.attr == part)):
            return True
    return False


def _may_go_to_pipeline(context: Context) -> bool:
    """Whether a VAE that is not seen to run may be left to a pipeline, which upcasts it."""
    modules = filter(None, map(context.module_at, context.files_on_runs))
    return any(re.search(r"Pipeline|\bpipe(?:line)?\b", module.text) or _upcasts_by_hand(module) for module in modules)


def _upcasts_by_hand(module: Module) -> bool:
    return "force_upcast" in module.text or "upcast_vae" in module.text


def _calls_its_vae(context: Context, use: LayerUse) -> bool:
    calls = () if _upcasts_by_hand(context.module) else context.module.calls("encode", "decode")
    owners = [call.func.value for call in calls if isinstance(call.func, ast.Attribute)]
    for vae in (origin for owner in owners for origin in DefUse(context).origins(owner)):
        if isinstance(vae, ast.Attribute) and vae.attr == "vae":
            origin = context.precision(vae.value).origin
            if origin and use.weights.origin and origin.place == use.weights.origin.place:
                return True
    return False
