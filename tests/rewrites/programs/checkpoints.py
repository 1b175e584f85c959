"""Tiny random models in folders that are named like public checkpoints, where `from_pretrained` looks first."""

import contextlib
import io

_ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CHECKPOINTS = {
    "google/flan-t5-small": ("t5", {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}),
    "google-bert/bert-base-uncased": ("bert", _ENCODER),
    "microsoft/deberta-v3-base": ("deberta-v2", _ENCODER),
    "openai-community/gpt2": ("gpt2", {"n_embd": 8, "n_layer": 1, "n_head": 2}),
}


def provide(folder, text):
    """Saves the checkpoints that the text names, in fp16, as many are published."""
    for name, (kind, sizes) in CHECKPOINTS.items():
        if name in text and not (folder / name).exists():
            from transformers import AutoConfig, AutoModel

            config = AutoConfig.for_model(kind, vocab_size=16, bos_token_id=0, eos_token_id=0, **sizes)
            with contextlib.redirect_stderr(io.StringIO()):  # a progress bar
                AutoModel.from_config(config).half().save_pretrained(folder / name)
