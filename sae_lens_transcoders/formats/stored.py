"""The form in which every format's reader returns a transcoder, and its writer takes one."""

import json
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE, Transcoder
from sae_lens.registry import SAE_CLASS_REGISTRY
from sae_lens.util import str_to_dtype
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from sae_lens_transcoders.files import refuse_lfs_pointer, require_known_version
from sae_lens_transcoders.formats.metadata import FORMAT_KEY, FORMAT_VERSION, config_dict
from sae_lens_transcoders.models.hook_names import names_mlp_site, writes_raw_output
from sae_lens_transcoders.models.identity import IDENTITY_KEYS
from sae_lens_transcoders.models.loading import hub_name, load_config
from sae_lens_transcoders.ops.select import TopK
from sae_lens_transcoders.transcoders.classes import CROSS_LAYER_PREFIX, SPARSE_PREFIX
from sae_lens_transcoders.transcoders.metadata import (
    CROSS_LAYER,
    CROSS_LAYER_VERSION,
    cross_layers,
    layer_in,
)
from sae_lens_transcoders.transcoders.sae_lens_formula import (
    activation_of,
    is_known_class,
    unusual_settings,
)

TENSORS = ("W_enc", "b_enc", "W_dec", "b_dec")
MAX_TENSORS = 16
NOTE = "sae_lens_transcoders"
"""The key under which we store our metadata in other tools' files."""
_NOTED: dict[str, Any] = {
    **dict.fromkeys((*IDENTITY_KEYS, "dataset_path", "template_date"), str),
    **dict.fromkeys(("prepend_bos", "use_chat_formatting", "disable_concat_sequences"), bool),
    "context_size": int,
    CROSS_LAYER: dict,
    "seqpos_slice": list,
    "exclude_special_tokens": bool | list,
    "sequence_separator_token": int | str,
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class StoredTranscoder:
    """Weights and metadata. The tensors are memory-mapped if possible, and so not yet read."""

    tensors: dict[str, Tensor]
    """`W_enc` (F, d), `b_enc`, `W_dec` (F, d), `b_dec`, and optionally `threshold` and `W_skip`.
    Across layers, also `W_dec_later` (F, later layers, d). Tied, that is (F, 1, d), and comes
    with `decoder_gains` (F, later layers)."""
    metadata: dict[str, Any]
    k: int = 0
    """0 unless it is TopK."""
    signed: bool = False
    dtype: str = "float32"
    """What it is loaded as by default."""
    unusual: dict[str, Any] = field(default_factory=dict)
    """Settings of SAELens's that change the formula, and that no other format has."""

    def __post_init__(self) -> None:
        _check_tensors(self.tensors, self.unusual.get("d_out"), count_later_layers(self.metadata))
        require_k(self.k, self.d_sae, least=0)

    @classmethod
    def of(
        cls, transcoder: Transcoder, tensors: dict[str, Tensor] | None = None
    ) -> StoredTranscoder:
        """Give `tensors` if the transcoder is on the meta device, and so has no weights."""
        if not is_known_class(transcoder):
            raise ValueError(f"The formula of a {type(transcoder).__name__} is not known.")
        cfg, activation = transcoder.cfg, activation_of(transcoder)
        tensors = {name: t.cpu() for name, t in (tensors or transcoder.state_dict()).items()}
        tensors["W_enc"] = tensors["W_enc"].T
        unusual = unusual_settings(transcoder)
        unusual |= {} if cfg.d_out == cfg.d_in else {"d_out": cfg.d_out}
        k, signed = (
            (activation.k, activation.signed) if isinstance(activation, TopK) else (0, False)
        )
        return cls(tensors, cfg.metadata.to_dict(), k, signed, cfg.dtype, unusual)

    @property
    def d_sae(self) -> int:
        return self.tensors["W_enc"].shape[0]

    @property
    def d_model(self) -> int:
        return self.tensors["W_enc"].shape[1]

    @property
    def layer(self) -> int | None:
        return layer_in(self.metadata)

    @property
    def activation(self) -> str:
        if self.k:
            return f"{'signed ' if self.signed else ''}TopK-{self.k}"
        return "JumpReLU" if "threshold" in self.tensors else "ReLU"

    @property
    def widest_dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, (tensor.dtype for tensor in self.tensors.values()))

    def config(self) -> dict[str, Any]:
        """As SAELens saves it."""
        kind = "jumprelu_" if "threshold" in self.tensors else ""
        kind = f"{'signed_' if self.signed else ''}topk_" if self.k else kind
        kind = CROSS_LAYER_PREFIX + kind if cross_layers(self.metadata) else kind
        return config_dict(
            f"{kind}{'skip_' if 'W_skip' in self.tensors else ''}transcoder",
            self.d_model,
            self.d_sae,
            **({"k": self.k} if self.k else {}),
            **self.unusual,
            dtype=self.dtype,
            device="cpu",
            metadata=self.metadata,
        )

    def for_loading(
        self, device: str, dtype: str | None, copy: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What SAELens's loaders return. Unless `copy`, weights may stay the file's own pages."""
        config = self.config() | {"device": device, "dtype": dtype or self.dtype}
        tensors = dict(self.tensors)
        tensors["W_enc_rows"] = tensors.pop("W_enc")
        return _with_sparse_class(config), placed(tensors, config, copy)

    def note(self) -> str:
        noted = {key: self.metadata[key] for key in _NOTED if self.metadata.get(key) is not None}
        return json.dumps({FORMAT_KEY: FORMAT_VERSION, **noted}, default=str)

    def model_config(self) -> Any:
        if not (name := self.metadata.get("model_name")):
            raise ValueError("its site depends on the model, which it does not name; pass `model`")
        try:
            return load_config(hub_name(name), revision=self.metadata.get("model_revision"))
        except OSError:
            raise ValueError(
                f"its site depends on the model, and the config of {name} cannot be read"
            ) from None

    def require_usual_formula(self) -> None:
        if self.unusual:
            raise ValueError(f"it sets {min(self.unusual)}, which only SAELens's format has")

    def require_mlp_site(self) -> int:
        """Its layer, if it maps an MLP's input to its raw output, as most formats assume."""
        x_name, y_name = self.metadata.get("hook_name"), self.metadata.get("hook_name_out")
        is_mlp = names_mlp_site(x_name, y_name, lambda: writes_raw_output(self.model_config()))
        if is_mlp and self.layer is not None:
            return self.layer
        raise ValueError(
            f"it maps {x_name} to {y_name}, and the format only an MLP's input to its raw output"
        )


def require_k(k: object, d_sae: int, least: int = 1) -> None:
    if type(k) is not int:
        raise ValueError(f"k is {k!r}, not a whole number")
    if not least <= k <= d_sae:
        raise ValueError(f"k is {k}, but it has {d_sae} features")


def count_later_layers(metadata: dict[str, Any]) -> int:
    """How many later layers its features write to. Checks what the metadata says about that."""
    if (own := metadata.get(CROSS_LAYER)) is None:
        return 0
    version = own.get("format_version") if isinstance(own, dict) else None
    require_known_version(version, CROSS_LAYER_VERSION, "its cross-layer transcoder")
    layers, layer = own.get("layers"), layer_in(metadata)
    is_list = isinstance(layers, list) and all(type(n) is int for n in layers)
    if not is_list or layer not in layers or layers != sorted(set(layers)):
        raise ValueError(f"it is for layer {layer}, but its transcoder's layers are {layers!r:.99}")
    return len(layers) - 1 - layers.index(layer)


def split_decoder(decoder: Tensor) -> dict[str, Tensor]:
    """Our names for views of a decoder (F, its own and later layers, d)."""
    later = {"W_dec_later": decoder[:, 1:]} if decoder.shape[1] > 1 else {}
    return {"W_dec": decoder[:, 0]} | later


def read_note(text: Any) -> dict[str, Any]:
    """The metadata that `StoredTranscoder.note` left, if any."""
    noted = json.loads(text) if isinstance(text, str) else {}
    noted = noted if isinstance(noted, dict) else {}
    require_known_version(noted.get(FORMAT_KEY, FORMAT_VERSION), FORMAT_VERSION, "its note")
    return {key: value for key, value in noted.items() if isinstance(value, _NOTED.get(key, ()))}


def map_safetensors(file: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and what our note in the header says."""
    refuse_lfs_pointer(file)
    try:
        with safe_open(file, "pt") as opened:
            if len(names := opened.keys()) > MAX_TENSORS:
                raise ValueError(
                    f"{file.name} has {len(names):,} tensors, too many for a transcoder"
                )
            tensors = {name: opened.get_tensor(name) for name in names}
            return tensors, read_note((opened.metadata() or {}).get(NOTE))
    except (RuntimeError, SafetensorError, TypeError) as error:
        raise ValueError(f"{file.name} is truncated or damaged ({error!s:.200})") from None


def compact(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, copied where they share or do not fill a storage, which writers cannot take."""
    starts = [tensor.data_ptr() for tensor in tensors.values()]

    def is_compact(tensor: Tensor) -> bool:
        fills_storage = (
            tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        )
        return fills_storage and starts.count(tensor.data_ptr()) == 1

    return {
        name: tensor if is_compact(tensor) else tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def placed(tensors: dict[str, Tensor], config: dict[str, Any], copy: bool) -> dict[str, Tensor]:
    """On the config's device and at its dtype, with at most one copy of each.

    `W_dec_later` stays as it is, since it is large and few of its rows are used.
    """
    like = config["device"], str_to_dtype(config["dtype"])
    moved = {
        name: tensor.to(*like, copy=copy, memory_format=torch.contiguous_format).contiguous()
        for name, tensor in tensors.items()
        if name != "W_dec_later"
    }
    return tensors | moved


def assemble(config: dict[str, Any], weights: dict[str, Tensor]) -> Transcoder:
    """A transcoder that holds these tensors uncopied, of our sparse class if there is one."""
    if (name := config["architecture"]) not in SAE_CLASS_REGISTRY:
        raise ValueError(
            f"SAELens has no architecture {name}. Is SAE_LENS_TRANSCODERS_DISABLE set?"
        )
    config, weights = _with_sparse_class(config), dict(weights)
    # SAELens would read all of it, to move it and to make it contiguous.
    later = weights.pop("W_dec_later", None) if name.startswith(CROSS_LAYER_PREFIX) else None
    transcoder = SAE.load_from_disk("", converter=lambda *_, **__: (config, weights))
    if later is not None:
        transcoder.W_dec_later = nn.Parameter(later, requires_grad=False)
    return transcoder


def _with_sparse_class(config: dict[str, Any]) -> dict[str, Any]:
    name = SPARSE_PREFIX + config["architecture"]
    return config | {"architecture": name} if name in SAE_CLASS_REGISTRY else config


def _check_tensors(tensors: dict[str, Tensor], d_out: int | None, n_later: int) -> None:
    if missing := [name for name in TENSORS if name not in tensors]:
        raise ValueError(f"it has no tensor {missing[0]}")
    F, d = tensors["W_enc"].shape if tensors["W_enc"].ndim == 2 else (0, 0)
    shapes = {"W_enc": (F, d), "b_enc": (F,), "W_dec": (F, d_out or d), "b_dec": (d_out or d,)}
    shapes |= {"threshold": (F,), "W_skip": (d_out or d, d)}
    if n_later:
        later = F, 1 if "decoder_gains" in tensors else n_later, d_out or d
        shapes |= {"W_dec_later": later, "decoder_gains": (F, n_later)}
        if "W_dec_later" not in tensors or tensors["W_dec_later"].shape != later:
            raise ValueError(f"it has no W_dec_later of shape {later}, for its later layers")
    for name, tensor in tensors.items():
        if name not in shapes:
            raise ValueError(f"it has {name}, for which a transcoder's formula has no place")
        if tensor.dtype not in _FLOATS:
            raise ValueError(f"{name} is {tensor.dtype}, not 16- to 64-bit floats")
        if not F * d or tensor.shape != shapes[name]:
            found = ", ".join(f"{name} {tuple(t.shape)}" for name, t in tensors.items())
            raise ValueError(
                f"its shapes are {found}, not W_enc (F, d), b_enc (F,), W_dec (F, d), b_dec (d,)"
            )
