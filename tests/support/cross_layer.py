"""A cross-layer transcoder for the tiny models: files written by hand, and plain torch hooks."""

from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file

import sae_lens_transcoders as slt

from support import tiny
from support.truth import activations, at_mlp, random_weights

LAYERS = range(tiny.N_LAYERS)
THRESHOLD = torch.linspace(0, 0.3, 96)
WEIGHTS = [random_weights(seed=layer) for layer in LAYERS]
DECODERS = [
    torch.stack([random_weights(seed=10 * layer + n)["W_dec"] / 6 for n in LAYERS[layer:]], dim=1)
    for layer in LAYERS
]
"""By layer, (features, its own and later layers, d)."""


def save_for_circuit_tracer(folder, hooks=("mlp.hook_in", "mlp.hook_out"), dtype=torch.float32):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    config = {"model_kind": "cross_layer_transcoder", "model_name": "org/model"}
    config |= {"feature_input_hook": hooks[0], "feature_output_hook": hooks[1]}
    (folder / "config.yaml").write_text(yaml.dump(config))
    for n, weights in enumerate(WEIGHTS):
        own = {name: weights[name] for name in ("W_enc", "b_enc", "b_dec")}
        files = {"W_enc": own | {"threshold": THRESHOLD}, "W_dec": {"W_dec": DECODERS[n]}}
        for file, tensors in files.items():
            named = {f"{name}_{n}": tensor.to(dtype) for name, tensor in tensors.items()}
            save_file(named, folder / f"{file}_{n}.safetensors")
    return folder


def load(device="cpu"):
    return slt.load_transcoders(save_for_circuit_tracer("clt"), device)


def acts_of(layer, x):
    acts = activations(WEIGHTS[layer], x).float()
    return acts * (acts > THRESHOLD)


def write_of(acts, layer):
    """What activations, by layer, write to one layer."""
    return sum(own @ DECODERS[n][:, layer - n] for n, own in acts.items() if n <= layer)


@contextmanager
def by_hand(model, name="llama", edit=lambda layer, acts: acts, spliced=lambda layer: False):
    """Edit the activations. `spliced` says where the MLP is replaced: a flag, or a mask of tokens.

    Yields, by layer, the MLP's y and the transcoder's output.
    """
    before, after, seen = {}, {}, {}

    def at_layer(layer, x, y):
        before[layer] = acts_of(layer, x)
        after[layer] = edit(layer, before[layer].clone())
        output = write_of(after, layer) + WEIGHTS[layer]["b_dec"]
        seen[layer] = y, output
        edited = y + write_of(after, layer) - write_of(before, layer)
        return output.where(torch.as_tensor(spliced(layer))[..., None], edited)

    with ExitStack() as stack:
        for layer in LAYERS:
            stack.enter_context(at_mlp(model, name, layer, partial(at_layer, layer)))
        yield seen
