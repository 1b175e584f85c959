"""The pretrained models that outgrow fp16, and the layers that transformers keeps in fp32 for them."""

import ast
import re
from typing import NamedTuple

from firstfault_engine.analysis.module import argument, last_name
from firstfault_engine.analysis.precision import LayerUse
from firstfault_engine.analysis.rule import Context


class Family(NamedTuple):
    name: str
    pattern: str  # in the name of its class or checkpoint
    source: str  # where it is shown to fail
    kept_in_fp32: str = ""  # the submodule that `from_pretrained` spares when it is the one to cast
    part: str = ""  # the component of a pipeline that fails
    library: str = "transformers"


_T5_SOURCE = "transformers' modeling_t5.py, which keeps `wo` in fp32 and clamps the hidden states"
_VLLM = "vLLM's config/model.py, which refuses to run it in float16"
SDXL = Family(
    "SDXL's VAE",
    r"(?i)^stabilityai/(?:sdxl-(?:vae|turbo)|stable-diffusion-xl-)",
    "diffusers' pipeline_stable_diffusion_xl.py, which upcasts it",
    part="vae",
    library="diffusers",
)
_FAMILIES = (
    Family("LongT5 models", r"(?i)long-?t5", "transformers' modeling_longt5.py, which clamps the hidden states"),
    Family(
        "T5 models",
        r"\b(?:U?M)?T5[A-Z]|(?i:(?:^|[/_ -])(?:u?m|by|code)?t5(?:[p_ -]|$)|\bul2\b)|\bT0(?:pp?|_3B)?$",
        _T5_SOURCE,
        "wo",
    ),
    Family("Gemma 2 and 3 models", r"(?i)gemma-?[23](?![\dbn])|(?:embedding|med)gemma", _VLLM),
    Family("GLM-4-0414 and GLM-Z1 models", r"\bGlm4(?:For|Model)|(?i:\bglm-(?:4-\w+-(?:base-)?0414|z1-))", _VLLM),
    Family("PLaMo 2 models", r"(?i)\bplamo-2", _VLLM),
    SDXL,
    Family(
        "Stable Cascade's prior",
        r"StableCascadePriorPipeline|^stabilityai/stable-cascade-prior",
        "diffusers' page on Stable Cascade",
        part="prior",
        library="diffusers",
    ),
    Family(
        "Sana's text encoder",
        r"\bSana\w*Pipeline|^Efficient-Large-Model/Sana",
        "diffusers' page on Sana",
        part="text_encoder",
        library="diffusers",
    ),
    Family(
        "Z-Image's transformer",
        r"\bZImage\w*(?:Pipeline|Transformer2DModel)|^Tongyi-MAI/Z-Image",
        "https://github.com/Tongyi-MAI/Z-Image/issues/14",
        part="transformer",
        library="diffusers",
    ),
)


def family_of(context: Context, use: LayerUse, call: ast.Call) -> Family | None:
    if "from_pretrained" not in use.name and "pipeline" not in use.name:  # fresh weights are small
        return None
    names = [use.name, *map(str, checkpoints_of(context, call))]
    families = (family for family in _FAMILIES if use.name.startswith(f"{family.library}."))
    return next((family for family in families if any(re.search(family.pattern, name) for name in names)), None)


def checkpoints_of(context: Context, call: ast.Call) -> tuple[object, ...]:
    checkpoint = argument(call, 1 if last_name(call) == "pipeline" else 0, "pretrained_model_name_or_path", "model")
    return context.constants(checkpoint) if checkpoint else ()


def loads_a_partly_fp32_model(context: Context) -> bool:
    """Whether a run through this file has `from_pretrained` cast a model and spare some of its layers."""
    for use in context.uses([]):
        there, origin = context.at(use.made_at.path), use.weights.origin
        call = there.module.expression_at(use.made_at.span) if there else None
        if there and isinstance(call, ast.Call) and origin and origin.place == use.made_at:
            family = family_of(there, use, call)
            if family and family.kept_in_fp32:
                return True
    return False
