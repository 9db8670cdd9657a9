"""Transcoders in SAELens's folder format, written by hand."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from support.truth import activations, random_weights

X = torch.randn(10, 32, generator=torch.Generator().manual_seed(1))


def save_folder(folder, kind="topk", layer=0, **settings):
    """As SAELens writes it, by hand. Gives the output for X in float64."""
    weights, k = random_weights(seed=layer), 20 if "topk" in kind else 0
    acts = activations(weights, X, k, "signed" in kind)
    rng = torch.Generator().manual_seed(2)
    if "jumprelu" in kind:
        weights["threshold"] = torch.rand(96, generator=rng) - 0.3
        acts = acts * (acts > weights["threshold"])
    output = acts @ weights["W_dec"].double() + weights["b_dec"]
    if "skip" in kind:
        weights["W_skip"] = torch.randn(32, 32, generator=rng)
        output += X.double() @ weights["W_skip"].double().T
    hooks = {
        "hook_name": f"blocks.{layer}.mlp.hook_in",
        "hook_name_out": f"blocks.{layer}.mlp.hook_out",
    }
    metadata = hooks | {"sae_lens_version": "6.61.5", "model_name": "org/model", "context_size": 77}
    config = {
        "d_in": 32,
        "d_out": 32,
        "d_sae": 96,
        "dtype": "float32",
        "apply_b_dec_to_input": False,
    }
    config |= {
        "architecture": f"{kind}_transcoder".removeprefix("relu_"),
        **({"k": k} if k else {}),
    }
    config |= {"metadata": metadata | settings.pop("metadata", {})} | settings
    Path(folder).mkdir(parents=True)
    Path(folder, "cfg.json").write_text(json.dumps(config))
    weights["W_enc"] = weights["W_enc"].T.contiguous()
    save_file(weights, Path(folder, "sae_weights.safetensors"))
    return output
