"""pretrained-half, on a small T5 whose feed-forward output is as large as the published models'."""

import pytest
import torch

from firstfault_engine.analysis.text_edits import apply_edits
from firstfault_rules.lint.pretrained_half.sdpa_models import MODELS
from lint.project import lint, rule_named, run

HEAD = "import torch\nfrom transformers import AutoModel, Trainer, TrainingArguments, pipeline\n"
LOAD = "model = AutoModel.from_pretrained"
VAE = "import diffusers as d\nvae = d.AutoencoderKL.from_pretrained"
PIPE = "import diffusers as d\npipe = d.DiffusionPipeline.from_pretrained"
XL = "'stabilityai/stable-diffusion-xl-base-1.0'"
HOLDER = """
class Holder(torch.nn.Module):
    def __init__(self):
        self.vae = vae
    def forward(self, z):
        return self.vae.decode(z)
"""
CASES = {
    f"{LOAD}('google/flan-t5-xl').half()": "warning",
    f"{LOAD}('google/mt5-base')\nTrainer(model, TrainingArguments(fp16=True)).train()": "warning",
    f"{LOAD}('google/gemma-3-1b-it', dtype='float16')": "warning",
    f"{LOAD}('gpt2', dtype=torch.half, attn_implementation='eager')": "warning",
    "pipeline('summarization', 'google/long-t5-local-base', dtype=torch.half)": "warning",
    f"{LOAD}('google/flan-t5-xl', dtype=torch.half)": "hint",
    f"{LOAD}('google/flan-t5-xl', dtype=torch.bfloat16)": None,
    f"{LOAD}('google/flan-t5-xl')": None,
    f"{LOAD}('google/gemma-2b').half()": None,
    f"{LOAD}('microsoft/resnet50').half()": None,
    f"{LOAD}('zai-org/GLM-4-9B-0414').half()": "warning",
    f"{LOAD}('zai-org/glm-4-9b-chat').half()": None,
    f"{VAE}('stabilityai/sdxl-vae').half()\nvae.decode(z)": "warning",
    f"{VAE}('stabilityai/sdxl-vae')\nwith torch.autocast('cuda'): vae.encode(z)": "warning",
    f"{VAE}('stabilityai/sdxl-vae').half()\nvae.float()\nvae.decode(z)": None,
    f"{VAE}('madebyollin/sdxl-vae-fp16-fix').half()\nvae.decode(z)": None,
    f"{VAE}('stabilityai/sdxl-vae').half()\nd.StableDiffusionXLPipeline.from_pretrained(p, vae=vae)('a')": None,
    f"{VAE}(p, subfolder='vae').half()\nd.StableDiffusionXLPipeline.from_pretrained(p)\nvae.encode(z)": "warning",
    f"{VAE}(p, subfolder='vae').to(torch.half)\nd.StableDiffusionXLPipeline.from_pretrained(q)\nvae.encode(z)": None,
    f"{VAE}(p, subfolder='vae').to(torch.half)\nd.StableDiffusionPipeline.from_pretrained(p)\nvae.encode(z)": None,
    f"{VAE}('stabilityai/sdxl-vae')\n{HOLDER}\nHolder().half()(z)": "warning",
    f"{PIPE}({XL}, torch_dtype=torch.half)\npipe('a')": None,
    f"{PIPE}({XL}, torch_dtype=torch.half)\npipe.vae.decode(z)": "warning",
    f"{PIPE}({XL}, torch_dtype=torch.half)\npipe.vae.to(torch.float32)\npipe.vae.decode(z)": None,
    f"{PIPE}({XL}, torch_dtype=torch.half, vae=fixed)\npipe.vae.decode(z)": None,
    f"{PIPE}({XL})\nwith torch.autocast('cuda'): pipe('a')": "warning",
    f"{PIPE}({XL})\nwith torch.autocast('cuda'): pipe('a', output_type='latent')": None,
    f"import diffusers as d\nd.UNet2DConditionModel.from_pretrained({XL}, subfolder='unet').half()(z)": None,
    f"{PIPE}('Tongyi-MAI/Z-Image-Turbo', torch_dtype=torch.half)": "warning",
    f"{PIPE}('Efficient-Large-Model/Sana_600M', torch_dtype=torch.half)": "warning",
    f"{PIPE}('Efficient-Large-Model/Sana_600M', torch_dtype=torch.half)\npipe.text_encoder.to(torch.bfloat16)": None,
    f"{PIPE}('black-forest-labs/FLUX.1-dev', torch_dtype=torch.half)": None,
}


@pytest.mark.parametrize("script", CASES)
def test_which_models_are_flagged(tmp_path, script):
    findings = lint(tmp_path, {"train.py": HEAD + script}, "pretrained-half")
    assert (findings[0].severity if findings else None) == CASES[script]


@pytest.mark.skipif(torch.__version__ < (2, 2), reason="transformers refuses SDPA on torch 2.1.0")
def test_eager_attention_gives_way_to_sdpa_unless_its_weights_are_used(tmp_path):
    source = f"{HEAD}{LOAD}('gpt2', attn_implementation='eager').half()\n"
    [finding] = lint(tmp_path, {"train.py": source})
    assert apply_edits(source, finding.fixes[0].edits) == source.replace("eager", "sdpa")
    [finding] = lint(tmp_path, {"train.py": source + "model(output_attentions=True)"})
    assert [fix.id for fix in finding.fixes] == ["bf16"]


@pytest.mark.parametrize(
    ("loading", "has_sdpa"),
    [
        ("AutoModel.from_pretrained('meta-llama/Llama-3.1-8B'", True),
        ("LlamaForCausalLM.from_pretrained('runs/last'", True),
        ("AutoModel.from_pretrained('microsoft/deberta-v3-base'", False),
        ("AutoModel.from_pretrained('runs/bert-base-ours'", False),
        ("AutoModel.from_pretrained(name", False),
        ("BertGenerationEncoder.from_pretrained('bert-base-uncased'", False),
        ("AutoModel.from_pretrained('microsoft/phi-2', trust_remote_code=True", False),
    ],
)
def test_sdpa_is_selected_only_for_a_model_that_is_known_to_have_it(tmp_path, loading, has_sdpa):
    head = f"import torch\nfrom transformers import {loading.partition('.')[0]}\n"
    [finding] = lint(tmp_path, {"train.py": f"{head}{loading}, attn_implementation='eager', dtype=torch.half)"})
    assert (finding.fixes[0].id == "attn-implementation") == (has_sdpa and torch.__version__ >= (2, 2))


def test_the_listed_models_have_sdpa():
    import transformers

    assert [name for name in MODELS if not getattr(transformers, f"{name}Model")._supports_sdpa] == []


def test_the_harm_and_both_cures(tmp_path, monkeypatch):
    from transformers import T5Config, T5EncoderModel

    torch.manual_seed(0)
    model = T5EncoderModel(T5Config(vocab_size=8, d_model=16, d_kv=4, d_ff=64, num_layers=1, num_heads=2)).eval()
    model.encoder.block[0].layer[1].DenseReluDense.wi.weight.data *= 30
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 2e4
    model.save_pretrained(tmp_path / "my-t5")
    monkeypatch.chdir(tmp_path)
    wanted = model(torch.tensor([[1, 2, 3]])).last_hidden_state

    def error(source):
        return (run(source)["result"].float() - wanted).abs().nan_to_num(9).max()

    rule = rule_named("pretrained-half")
    [finding] = lint(tmp_path, {"train.py": rule.bad})
    bf16, spared = (apply_edits(rule.bad, fix.edits) for fix in finding.fixes)
    assert bf16.partition("  #")[0] == rule.good.rstrip()
    assert error(rule.bad) > 0.5
    assert error(rule.good) < 0.1
    assert error(spared) < 0.01


def test_a_last_argument_in_parentheses_keeps_the_warning(tmp_path):
    [finding] = lint(tmp_path, {"run.py": HEAD + LOAD + '(("t5-small")).half()\nmodel(x)'}, "pretrained-half")
    assert [fix.id for fix in finding.fixes] == ["bf16"]
