"""Independent truth: the formula in float64, and plain torch hooks on the Hugging Face model."""

import argparse
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

import sae_lens_transcoders as slt

from support import tiny


def random_weights(d=tiny.D_MODEL, d_sae=96, seed=0):
    """As in a release file. The bias makes some of the k largest pre-activations negative."""
    rng = torch.Generator().manual_seed(seed)
    shapes = {"W_enc": (d_sae, d), "b_enc": (d_sae,), "W_dec": (d_sae, d), "b_dec": (d,)}
    weights = {name: torch.randn(shape, generator=rng) for name, shape in shapes.items()}
    return weights | {"W_enc": weights["W_enc"] / d**0.5, "b_enc": weights["b_enc"] - 2}


def activations(weights, x, k=0, signed=False):
    z = x.double() @ weights["W_enc"].double().T + weights["b_enc"].double()
    if k:
        z = z * (z >= z.sort(descending=True).values[..., k - 1 : k])
    return z if signed else z.clamp_min(0)


def formula(weights, x, k=0, signed=False):
    return (
        activations(weights, x, k, signed) @ weights["W_dec"].double() + weights["b_dec"].double()
    )


def save_release(path, weights, layer=1, k=0, signed=False):
    args = argparse.Namespace(topk=k, topk_input="preactivation" if signed else "relu")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"transcoder": weights, "args": args, "layer": layer}, path)
    return path


def release_transcoder(layer=1, k=8, **sizes):
    weights = random_weights(**sizes)
    path = save_release(f"made-{os.urandom(4).hex()}.pt", weights, layer, k)
    return slt.load_transcoder(path), weights


@contextmanager
def at_mlp(model, name, layer, edit):
    """`edit(x, y)` replaces the MLP's output, unless it returns None."""
    mlp = model.get_submodule(tiny.MLPS[name].format(layer))
    with mlp.register_forward_hook(lambda _, args, y: edit(args[0], y)):
        yield


def mlp_pairs(model, tokens, name="llama", layer=1):
    seen = []
    with torch.no_grad(), at_mlp(model, name, layer, lambda x, y: seen.extend([x, y])):
        model(tokens, use_cache=False)
    return seen


def python(*arguments, check=True, **environment):
    """Runs a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
