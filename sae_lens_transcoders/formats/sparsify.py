"""sparsify's `<run>/<hookpoint>/{cfg.json,sae.safetensors}`; `<run>/config.json` has the model."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel

from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.formats.stored import NOTE, StoredTranscoder, compact, map_safetensors
from sae_lens_transcoders.models.hook_names import layer_of_module, mlp_modules
from sae_lens_transcoders.models.kinds import find_blocks
from sae_lens_transcoders.models.layout import mlp_names

CONFIG, WEIGHTS, RUN_CONFIG = "cfg.json", "sae.safetensors", "config.json"
_THEIR_NAMES = {"W_enc": "encoder.weight", "b_enc": "encoder.bias"}


def read(folder: Path, layer: int | None) -> StoredTranscoder:
    config, folder = read_config(folder / CONFIG), folder.absolute()
    # A run with several seeds has one more level.
    home = folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder
    run = read_config(file) if (file := home.parent / RUN_CONFIG).exists() else {}
    _require_transcoder(config, run)
    tensors, noted = map_safetensors(folder / WEIGHTS)
    our_names = {theirs: ours for ours, theirs in _THEIR_NAMES.items()}
    tensors = {our_names.get(name, name): tensor for name, tensor in tensors.items()}
    if bool(config.get("skip_connection")) != ("W_skip" in tensors) or "threshold" in tensors:
        raise ValueError(f"its {CONFIG} does not fit its tensors, {', '.join(tensors)}")
    facts = {"model_name": run.get("model"), "dataset_path": run.get("dataset")}
    facts |= {"context_size": run.get("ctx_len"), "prepend_bos": False if run else None}
    facts = {key: value for key, value in facts.items() if value is not None} | noted
    layer, site = _site(home.name, layer)
    stored = StoredTranscoder(tensors, site_metadata(layer, **site | facts), config["k"])
    return stored if "transcode" in config else _with_input_bias_folded(stored)


def _with_input_bias_folded(stored: StoredTranscoder) -> StoredTranscoder:
    """Until `transcode` joined its config, sparsify's encoder read x - b_dec. The skip read x."""
    W_enc, b_enc, b_dec = (stored.tensors[name] for name in ("W_enc", "b_enc", "b_dec"))
    shift = torch.cat([rows.double() @ b_dec.double() for rows in W_enc.split(1024)])
    folded = (b_enc - shift).to(torch.promote_types(b_enc.dtype, torch.float32))
    return replace(stored, tensors=stored.tensors | {"b_enc": folded})


def _require_transcoder(config: dict[str, Any], run: dict[str, Any]) -> None:
    # Old files say it in the run's config. Without that, a skip tells: no autoencoder needs one.
    if not config.get("transcode", run.get("transcode", config.get("skip_connection"))):
        raise ValueError(
            f"neither its {CONFIG} nor its run's {RUN_CONFIG} says `transcode`, so it is an "
            "autoencoder"
        )
    if config.get("activation", "topk") != "topk" or config.get("signed"):
        rule = "signed" if config.get("signed") else config["activation"]
        raise ValueError(f"its activation is {rule}, for which SAELens has no transcoder")
    if not config.get("k"):
        raise ValueError(f"its {CONFIG} has no k")


def _site(name: str, layer: int | None) -> tuple[int, dict[str, Any]]:
    """Only the folder's name says where it was trained."""
    if (own := layer_of_module(name := name.lower())) is not None:
        model_type = mlp_modules(own)[name]
        return own, {"sparsify_hookpoint": name} | (
            {"model_type": model_type} if model_type else {}
        )
    if re.search(r"(^|\.)(h|layers)\.\d+", name):
        raise ValueError(f"its hookpoint, {name}, is not an MLP")
    if layer is None:
        raise ValueError("its folder is not named as in layers.8.mlp; pass `layer`")
    return layer, {}


def write(folder: Path, transcoders: Sequence[StoredTranscoder]) -> None:
    hookpoints = [_hookpoint(stored) for stored in transcoders]
    for stored, hookpoint in zip(transcoders, hookpoints, strict=True):
        (own := folder / hookpoint).mkdir()
        # sparsify would round all tensors to the dtype of the first.
        tensors = {
            _THEIR_NAMES.get(name, name): tensor.to(stored.widest_dtype)
            for name, tensor in stored.tensors.items()
        }
        save_file(compact(tensors), own / WEIGHTS, {NOTE: stored.note()})
        del tensors
        (own / CONFIG).write_text(json.dumps(_config(stored) | {"d_in": stored.d_model}))
    metadata = transcoders[0].metadata
    run: dict[str, Any] = {"sae": _config(transcoders[0]), "hookpoints": hookpoints}
    run |= {"model": metadata.get("model_name"), "ctx_len": metadata.get("context_size")}
    (folder / RUN_CONFIG).write_text(json.dumps(run, default=str))


def _hookpoint(stored: StoredTranscoder) -> str:
    stored.require_usual_formula()
    if not stored.k or stored.signed:
        raise ValueError(f"it is {stored.activation}, and sparsify has only the top k of ReLU(z)")
    layer, metadata = stored.require_mlp_site(), stored.metadata
    own = str(metadata.get("sparsify_hookpoint"))
    return own if own in mlp_modules(layer) else _mlp_path(layer, metadata.get("model_type"))


def _mlp_path(layer: int, model_type: str | None) -> str:
    """In the Hugging Face base model, which sparsify loads."""
    config = AutoConfig.for_model(model_type or "llama")
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    blocks = find_blocks(model, config)
    path = f"{blocks}.{layer}.{mlp_names(model.get_submodule(blocks)[0])[-1]}"
    if path not in mlp_modules(layer):
        raise ValueError(f"its MLP is {path}, which we would not read back as one")
    return path


def _config(stored: StoredTranscoder) -> dict[str, Any]:
    return {
        "activation": "topk",
        "num_latents": stored.d_sae,
        "k": stored.k,
        "normalize_decoder": False,
        "skip_connection": "W_skip" in stored.tensors,
        "transcode": True,
    }
