"""SAELens's folder of `cfg.json` and `sae_weights.safetensors`; of several, `blocks.N.mlp` each."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sae_lens import TopKTranscoderConfig, Transcoder
from sae_lens.constants import RUNNER_CFG_FILENAME, SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from sae_lens.loading.pretrained_sae_loaders import handle_config_defaulting
from safetensors.torch import save_file
from torch import Tensor

from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.files import require_known_version
from sae_lens_transcoders.formats.metadata import FORMAT_KEY, FORMAT_VERSION
from sae_lens_transcoders.formats.stored import (
    StoredTranscoder,
    assemble,
    compact,
    map_safetensors,
    placed,
    require_k,
)
from sae_lens_transcoders.models.hook_names import site_id
from sae_lens_transcoders.privacy import public_settings
from sae_lens_transcoders.transcoders.classes import CrossLayer
from sae_lens_transcoders.transcoders.metadata import CROSS_LAYER

_HOOK_KEYS = "hook_name", "hook_name_out"


def open_folder(folder: Path) -> tuple[Transcoder, dict[str, Any], dict[str, Tensor]]:
    """The transcoder on the meta device, which proves that it loads, its config and its tensors."""
    config = read_config(folder / SAE_CFG_FILENAME)
    if not str(architecture := config.get("architecture")).endswith("transcoder"):
        raise ValueError(f"its architecture is {architecture}, which is not a transcoder")
    weights = map_safetensors(folder / SAE_WEIGHTS_FILENAME)[0]
    if integers := [name for name, tensor in weights.items() if not tensor.is_floating_point()]:
        raise ValueError(f"{integers[0]} is not floats")
    try:
        config = {"dtype": "float32"} | handle_config_defaulting(config) | {"device": "meta"}
        version = config["metadata"].get(FORMAT_KEY, FORMAT_VERSION)
        require_known_version(version, FORMAT_VERSION, "it")
        if "topk" in str(architecture):
            require_k(config.get("k", TopKTranscoderConfig.k), config["d_sae"])
        if not all(isinstance(config["metadata"].get(key), str | None) for key in _HOOK_KEYS):
            raise ValueError("its hook names are not text")
        config["metadata"] = public_settings(with_revision(config["metadata"], folder))
        skeleton = assemble(config, placed(weights, config, copy=False))
        if isinstance(skeleton, CrossLayer) != (CROSS_LAYER in config["metadata"]):
            raise ValueError("its architecture and its metadata disagree on being cross-layer")
        if isinstance(skeleton, CrossLayer):  # whose later decoders SAELens has not checked
            StoredTranscoder.of(skeleton, weights)
        return skeleton, config, weights
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"its config does not fit ({type(error).__name__}: {error})") from None


def with_revision(metadata: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Results from before version 0.3 have their model's revision only among the run's settings."""
    if "model_revision" in metadata or not (file := folder / RUNNER_CFG_FILENAME).exists():
        return metadata
    options = read_config(file).get("model_from_pretrained_kwargs") or {}
    return metadata | ({"model_revision": options["revision"]} if "revision" in options else {})


def read(folder: Path) -> StoredTranscoder:
    """The tensors keep the file's dtypes, which need not be the config's."""
    transcoder, _, tensors = open_folder(folder)
    return StoredTranscoder.of(transcoder, tensors)


def write(folder: Path, transcoders: Sequence[StoredTranscoder]) -> None:
    for stored in transcoders:
        own = (
            folder
            if len(transcoders) == 1 or stored.layer is None
            else folder / site_id(stored.layer)
        )
        own.mkdir(exist_ok=True)
        tensors = stored.tensors | {"W_enc": stored.tensors["W_enc"].T}
        save_file(compact(tensors), own / SAE_WEIGHTS_FILENAME)
        (own / SAE_CFG_FILENAME).write_text(json.dumps(stored.config(), default=str))
