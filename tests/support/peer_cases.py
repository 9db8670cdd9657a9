"""Tiny models and transcoders that circuit-tracer's environment can build too, bit for bit."""

import zlib
from pathlib import Path

import torch
import transformers as tf
import yaml
from safetensors.torch import save_file

D, N_LAYERS, N_FEATURES, K = 16, 3, 12, 3
TOKENS = [0, 5, 9, 17, 5, 30]
MODELS, KINDS = ("gpt2", "llama"), ("relu", "topk", "jumprelu", "skip", "cross-layer")
HOOKS = "hook_resid_mid", "hook_mlp_out"


def seeded(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


@torch.no_grad()
def model(name):
    ids = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
    if name == "gpt2":
        sizes = {"n_embd": D, "n_layer": N_LAYERS, "n_head": 4, "n_positions": 16}
        built = tf.GPT2LMHeadModel(tf.GPT2Config(**ids, **sizes))
    else:
        sizes = {"hidden_size": D, "intermediate_size": 24, "num_hidden_layers": N_LAYERS}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        built = tf.LlamaForCausalLM(tf.LlamaConfig(**ids, **sizes, **heads))
    for key, weight in built.named_parameters():
        weight.copy_(0.3 * seeded(key, *weight.shape) + (weight.ndim == 1 and "bias" not in key))
    return built.eval()


def weights(kind, layer):
    shapes = {"W_enc": (N_FEATURES, D), "b_enc": (N_FEATURES,), "W_dec": (N_FEATURES, D)}
    shapes |= {"b_dec": (D,)} | ({"W_skip": (D, D)} if kind == "skip" else {})
    found = {name: 0.25 * seeded(f"{name}{layer}", *shape) for name, shape in shapes.items()}
    found["b_enc"] -= 0.5
    return found | ({"threshold": torch.linspace(0, 0.5, N_FEATURES)} if kind == "jumprelu" else {})


def save_cross_layer(folder):
    """In circuit-tracer's layout, at the hooks of its published ones."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    config = dict(zip(("feature_input_hook", "feature_output_hook"), HOOKS, strict=True))
    (folder / "config.yaml").write_text(
        yaml.dump(config | {"model_kind": "cross_layer_transcoder"})
    )
    for layer in range(N_LAYERS):
        own = {f"{name}_{layer}": tensor for name, tensor in weights("jumprelu", layer).items()}
        del own[name := f"W_dec_{layer}"]
        save_file(own, folder / f"W_enc_{layer}.safetensors")
        decoder = 0.25 * seeded(name, N_FEATURES, N_LAYERS - layer, D)
        save_file({name: decoder}, folder / f"{name}.safetensors")
    return folder
