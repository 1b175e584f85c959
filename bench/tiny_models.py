"""Builds models of one package from tiny configs and prints their fp32 outputs as JSON, for lint_real_code.py."""

import importlib
import importlib.abc
import importlib.machinery
import json
import sys
import types
from collections.abc import Callable, Iterator

import torch
from torch.overrides import TorchFunctionMode

Model = tuple[str, Callable[[], torch.nn.Module], dict[str, object] | list[torch.Tensor]]


def transformers_models() -> Iterator[Model]:
    from transformers import AutoConfig, AutoModel

    tokens = torch.randint(3, 50, (2, 7))
    text = {"input_ids": tokens, "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
    image = {"pixel_values": torch.randn(2, 3, 32, 32)}
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert_like = {**sizes, "intermediate_size": 16}
    for name, settings, inputs in [
        ("bloom", sizes, text),
        ("mpt", sizes, text),
        ("mpnet", bert_like, text),
        ("roformer", bert_like, text),
        ("deberta-v2", {**bert_like, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, text),
        ("megatron-bert", bert_like, text),
        ("rembert", bert_like, text),
        ("convbert", {**bert_like, "embedding_size": 16}, text),
        ("openai-gpt", sizes, text),
        ("xlm", sizes, text),
        ("xlnet", {"vocab_size": 50, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}, text),
        ("cvt", {"embed_dim": [8, 8, 8], "num_heads": [1, 2, 2], "depth": [1, 2, 3]}, image),
        ("vitdet", {**sizes, "image_size": 32, "patch_size": 8, "residual_block_indices": [0]}, image),
    ]:
        config = AutoConfig.for_model(name, **settings)
        yield name, lambda config=config: AutoModel.from_config(config, attn_implementation="eager"), inputs


def diffusers_models() -> Iterator[Model]:
    from diffusers.models.autoencoders.autoencoder_kl_ltx2 import PerChannelRMSNorm
    from diffusers.models.embeddings import AttentionPooling
    from diffusers.models.transformers.consisid_transformer_3d import PerceiverAttention
    from diffusers.models.unets.unet_1d_blocks import UNetMidBlock1D

    yield "UNetMidBlock1D", lambda: UNetMidBlock1D(32, 32), [torch.randn(1, 32, 16)]
    yield "AttentionPooling", lambda: AttentionPooling(2, 16), [torch.randn(2, 5, 16)]
    yield "PerceiverAttention", lambda: PerceiverAttention(16, 8, 2), [torch.randn(2, 5, 16), torch.randn(2, 3, 16)]
    yield "PerChannelRMSNorm", PerChannelRMSNorm, [torch.randn(2, 4, 3, 3)]


def timm_models() -> Iterator[Model]:
    import timm

    timm.layers.set_fused_attn(False)
    small = {"img_size": 64}
    for name, settings in [
        ("vit_tiny_patch16_224", {**small, "depth": 1}),
        ("convit_tiny", {**small, "depth": 2, "local_up_to_layer": 1}),
        ("levit_128s", {**small, "depth": (1, 1, 1)}),
        ("levit_conv_128s", {**small, "depth": (1, 1, 1)}),
        ("efficientvit_m0", {**small, "depth": [1, 1, 1]}),
        ("davit_tiny", {"depths": (1, 1, 1, 1), "embed_dims": (24, 48, 96, 192)}),
        ("shvit_s1", {"depth": (1, 1, 1)}),
        ("pvt_v2_b0", {"depths": (1, 1, 1, 1)}),
    ]:
        yield (
            name,
            lambda name=name, settings=settings: timm.create_model(name, **settings),
            [torch.randn(2, 3, 64, 64)],
        )


def vit_pytorch_models() -> Iterator[Model]:
    sizes = {"image_size": 32, "patch_size": 8, "num_classes": 5, "dim": 16, "depth": 1, "heads": 2, "mlp_dim": 16}
    for module, name, settings in [
        ("vit", "ViT", sizes),
        ("simple_vit", "SimpleViT", sizes),
        ("deepvit", "DeepViT", sizes),
        ("pit", "PiT", {**sizes, "depth": (1, 1)}),
        ("vit_for_small_dataset", "ViT", sizes),
        (
            "nest",
            "NesT",
            {
                "image_size": 32,
                "patch_size": 4,
                "num_classes": 5,
                "dim": 16,
                "heads": 2,
                "num_hierarchies": 2,
                "block_repeats": (1, 1),
            },
        ),
        ("max_vit", "MaxViT", {"num_classes": 5, "dim": 16, "depth": (1,), "dim_head": 8, "window_size": 4}),
        (
            "levit",
            "LeViT",
            {"image_size": 32, "num_classes": 5, "dim": 16, "depth": 1, "heads": 2, "mlp_mult": 1, "stages": 2},
        ),
    ]:
        build = getattr(importlib.import_module(f"vit_pytorch.{module}"), name)
        yield module, lambda build=build, settings=settings: build(**settings), [torch.randn(2, 3, 32, 32)]


class AbsentTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """timm and vit-pytorch import torchvision for transforms that no model here uses. Each name is an empty class."""

    def find_spec(self, name, path=None, target=None):
        is_ours = name.partition(".")[0] == "torchvision"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: types.ModuleType) -> None:
        module.__getattr__ = lambda name: _Anything(name, (), {}) if name[0] != "_" else object().__getattribute__(name)


class _Anything(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class Calls(TorchFunctionMode):
    """Counts the calls that the fixes bring in, which shows that a model ran rewritten code."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in ("float", "to", "scaled_dot_product_attention")
        return func(*args, **(kwargs or {}))


def run(build: Callable[[], torch.nn.Module], inputs: dict[str, object] | list[torch.Tensor]) -> dict[str, object]:
    model = build().eval()
    # Layers that start at zero would hide the attention behind them, and tiny weights would make it uniform.
    for parameter in model.parameters():
        fan_in = parameter[0].numel() if parameter.dim() > 1 else 100
        parameter += torch.randn_like(parameter) * 0.5 / fan_in**0.5
    with Calls() as calls:
        result = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    output = result if isinstance(result, torch.Tensor) else result[0]
    return {"outputs": [output.flatten().tolist()], "calls": calls.count}


if __name__ == "__main__":
    package = sys.argv[1]
    if package in ("timm", "vit_pytorch"):
        sys.meta_path.insert(0, AbsentTorchvision())
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        print(json.dumps({name: run(build, inputs) for name, build, inputs in globals()[f"{package}_models"]()}))
