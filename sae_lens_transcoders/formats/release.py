"""The MI4ToolCalling release's `transcoder_layer<N>.pt` files."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from sae_lens import Transcoder
from sae_lens.util import str_to_dtype
from torch import Tensor

from sae_lens_transcoders.files import staged_file
from sae_lens_transcoders.formats.catalog import released_at
from sae_lens_transcoders.formats.metadata import config_dict, site_metadata
from sae_lens_transcoders.formats.torch_archive import (
    Inert,
    StoredTensor,
    TorchArchive,
    as_plain,
    as_tensor,
)
from sae_lens_transcoders.models.architectures import layer_named
from sae_lens_transcoders.ops.select import TopK
from sae_lens_transcoders.transcoder import (
    SignedTopKTranscoderConfig,
    SparseReLUTranscoderConfig,
    SparseTopKTranscoderConfig,
    activation_of,
)

TENSORS = ("W_enc", "b_enc", "W_dec", "b_dec")
_CONTEXT_SIZE = 128  # the card gives none; this is SAELens's default, which its tools need


def layer_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"transcoder_layer(\d+)\.pt", path.name.lower())
    return int(match[1]) if match else None


class ReleaseFile:
    """One checkpoint, checked and described, with none of its tensors read yet.

    `layer` and `k` (0 for ReLU) serve a file that says neither, and must agree with one that does.
    """

    def __init__(self, path: Path, layer: int | None = None, k: int | None = None) -> None:
        self.path, self.released = path, released_at(path)
        with self._naming_the_file():
            self._archive = TorchArchive(path)
            payload = self._archive.content
            if not isinstance(payload, dict):
                raise ValueError(f"it holds a {type(payload).__name__}, not a dict of tensors")
            self.tensors = _find_tensors(payload)
            self.d_sae, self.d_model = _widths(self.tensors)
            args = _find_args(payload)
            self.layer = self._agreed_layer(payload.get("layer"), layer)
            self.k, self.signed = self._activation(args, k)
        self.keys = [key for key in payload if isinstance(key, str)]

    def config(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The SAELens config. `overrides` holds `device`, `dtype` and anything for the metadata."""
        metadata: dict[str, Any] = {"context_size": _CONTEXT_SIZE, "prepend_bos": True}
        if entry := self.released:
            metadata |= entry.config_overrides
            metadata |= {"model_name": entry.model, "release": entry.release, "sae_id": entry.id}
        metadata |= overrides
        config: Any = SparseTopKTranscoderConfig if self.k else SparseReLUTranscoderConfig
        return config_dict(
            (SignedTopKTranscoderConfig if self.signed else config).architecture(),
            self.d_model,
            self.d_sae,
            **({"k": self.k} if self.k else {}),
            device=metadata.pop("device", None) or "cpu",
            dtype=metadata.pop("dtype", "float32"),
            metadata=site_metadata(self.layer, **metadata, sae_lens_training_version=None),
        )

    def weights(self, device: str, dtype: str) -> dict[str, Tensor]:
        """The state for our classes. On the CPU at the file's dtype, nothing is copied."""
        with self._naming_the_file():
            mapped = {name: self._archive.map(stored) for name, stored in self.tensors.items()}
        mapped["W_enc_rows"] = mapped.pop("W_enc")
        return {name: t.to(device, str_to_dtype(dtype)).contiguous() for name, t in mapped.items()}

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Cannot load {self.path}: {error}.") from None

    def _agreed_layer(self, stored: Any, asked: int | None) -> int:
        claims = {
            "its content says": _whole_number(stored, "layer"),
            "its name says": layer_in_name(self.path),
            "the call asks for": asked,
        }
        layers = {source: layer for source, layer in claims.items() if layer is not None}
        if not layers:
            raise ValueError("neither its name nor its content gives its layer; pass `layer`")
        if len(set(layers.values())) > 1:
            raise ValueError(", but ".join(f"{source} layer {n}" for source, n in layers.items()))
        return next(iter(layers.values()))

    def _activation(self, args: dict[Any, Any] | None, asked: int | None) -> tuple[int, bool]:
        if args is not None:
            k = _whole_number(args.get("topk"), "args.topk") or 0
            if "topk" not in args and self.released and self.released.k:
                warnings.warn(
                    f"{self.path} is read as ReLU, because its `args` have no `topk`; the card "
                    f"says TopK-{self.released.k}. Check it with `sae-lens-transcoders eval`.",
                    stacklevel=2,
                )
        elif asked is not None:
            k = asked
        elif self.released:
            k = self.released.k
        else:
            raise ValueError(
                "it has no readable `args` and is not in a folder named as on the hub, so its "
                "activation is unknown; pass `k` (0 for ReLU)"
            )
        if asked not in (None, k):
            raise ValueError(f"its `args` say k = {k}, but the call asks for {asked}")
        if not 0 <= k <= self.d_sae:
            raise ValueError(f"k is {k}, but it has {self.d_sae} features")
        rule = args.get("topk_input") if args and k else None
        if rule not in (None, "relu", "preactivation"):
            raise ValueError(f"args.topk_input is {rule!r}, not 'relu' or 'preactivation'")
        return k, rule == "preactivation"


def _find_tensors(payload: dict[Any, Any]) -> dict[str, StoredTensor]:
    places = [payload.get("transcoder"), payload.get("model"), payload]
    state = max(
        (place for place in places if isinstance(place, dict)),
        key=lambda place: sum(name in place for name in TENSORS),
    )
    if unexpected := [name for name in ("W_skip", "threshold", "b_pre") if name in state]:
        raise ValueError(f"it has {unexpected[0]}, for which the release's formula has no place")
    tensors = {}
    for name in TENSORS:
        if (stored := as_tensor(state.get(name))) is None:
            raise ValueError(f"it has no tensor {name} under 'transcoder', 'model' or at the top")
        if stored.dtype is None:
            raise ValueError(f"{name} is a {stored.storage_type}, not 16- to 64-bit floats")
        tensors[name] = stored
    return tensors


def _widths(tensors: dict[str, StoredTensor]) -> tuple[int, int]:
    match [tensors[name].shape for name in TENSORS]:
        case [[F, d], *others] if others == [(F,), (F, d), (d,)] and F > 0 and d > 0:
            return F, d
    found = ", ".join(f"{name} {stored.shape}" for name, stored in tensors.items())
    raise ValueError(
        f"its shapes are {found}, not W_enc (F, d), b_enc (F,), W_dec (F, d), b_dec (d,)"
    )


def _find_args(payload: dict[Any, Any]) -> dict[Any, Any] | None:
    args = payload.get("args")
    if isinstance(args, Inert) and all(str(key).startswith("_") for key in args):
        # Its fields are hidden, so that a missing `topk` would not mean ReLU.
        return None if args or args.arguments else args
    return args if isinstance(args, dict) else None


def _whole_number(value: Any, name: str) -> int | None:
    value = as_plain(value)
    if value is not None and (type(value) is not int or value < 0):
        raise ValueError(f"its {name} is {getattr(value, 'name', value)!r}, not a whole number")
    return value


def save_release(transcoder: Transcoder, folder: str | Path) -> Path:
    """Write `transcoder_layer<N>.pt` into a folder, as in the release, and return its path."""
    activation, layer = activation_of(transcoder), layer_named(transcoder.cfg.metadata.hook_name)
    if activation is None or layer is None or set(transcoder.state_dict()) != set(TENSORS):
        raise ValueError(
            "The release's format holds only ReLU and TopK transcoders of an MLP, without a skip "
            f"connection, and this is a {type(transcoder).__name__} at "
            f"{transcoder.cfg.metadata.hook_name}."
        )
    args: dict[str, Any] = {"topk": None}
    if isinstance(activation, TopK):
        args = {
            "topk": activation.k,
            "topk_input": "preactivation" if activation.signed else "relu",
        }
    weights = {**transcoder.state_dict(), "W_enc": transcoder.W_enc.detach().T}
    weights = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    path = Path(folder, f"transcoder_layer{layer}.pt").expanduser()
    if path.exists():
        raise FileExistsError(f"{path} exists. Move it, or name another folder.")
    with staged_file(path) as file:
        torch.save({"transcoder": weights, "args": args, "layer": layer}, file)
    return path


def load_from_hub(
    repo_id: str,
    folder_name: str,
    device: str = "cpu",
    force_download: bool = False,
    cfg_overrides: dict[str, Any] | None = None,
) -> tuple[dict[str, Any], dict[str, Tensor], None]:
    """SAELens's `PretrainedSaeHuggingfaceLoader` for this format."""
    file = _download(repo_id, folder_name, force_download)
    config = file.config({"device": device, **(cfg_overrides or {})})
    return config, file.weights(device, config["dtype"]), None


def config_from_hub(
    repo_id: str,
    folder_name: str,
    device: str | None = None,
    force_download: bool = False,
    cfg_overrides: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """SAELens's config getter for this format. Only the file itself knows its width."""
    file = _download(repo_id, folder_name, force_download)
    return file.config({"device": device, **(cfg_overrides or {})})


def _download(repo_id: str, filename: str, force: bool) -> ReleaseFile:
    return ReleaseFile(Path(hf_hub_download(repo_id, filename, force_download=force)))
