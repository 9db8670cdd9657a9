"""SAELens's transcoder classes with a sparse `forward`, and the signed and cross-layer ones.

`W_enc` has SAELens's shape, (d_in, d_sae). Read from a file with one row for each feature, it
is a transposed view, so loading copies nothing.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sae_lens
import torch
from torch import Tensor, nn

from sae_lens_transcoders.files import staged
from sae_lens_transcoders.ops.select import concatenated
from sae_lens_transcoders.transcoders.sae_lens_formula import ModuleFormula, formula_of

SPARSE_PREFIX = "sparse_"
"""Names our classes in SAELens's registry. Their configs are SAELens's own, and load without us."""
CROSS_LAYER_PREFIX = "cross_layer_"
LATER_DECODERS = "W_dec_later", "decoder_gains"


class _Sparse(sae_lens.Transcoder):
    def __init__(self, cfg: Any) -> None:
        if isinstance(cfg, _SparseConfig):  # which has served to choose this class
            cfg = copy.copy(cfg)
            cfg.__class__ = type(cfg).__bases__[-1]
        super().__init__(cfg)

    def forward(self, x: Tensor) -> Tensor:
        """(..., d_in) to (..., d_out)."""
        if isinstance(formula := formula_of(self), ModuleFormula):
            return super().forward(x)
        outputs = [formula.decode(formula.encode(part), part) for part in formula.chunks(x)]
        return concatenated(outputs).reshape(*x.shape[:-1], self.cfg.d_out)

    def process_state_dict_for_saving(self, state_dict: dict[str, Any]) -> None:
        state_dict["W_enc"] = state_dict["W_enc"].contiguous()

    def process_state_dict_for_loading(self, state_dict: dict[str, Any]) -> None:
        # SAELens copies whatever is not contiguous, so our loader hands W_enc over as rows.
        if "W_enc_rows" in state_dict:
            self._W_enc_rows = state_dict.pop("W_enc_rows")
            state_dict["W_enc"] = torch.empty_like(self.W_enc, device="meta")

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if (rows := self.__dict__.pop("_W_enc_rows", None)) is not None:
            state_dict = {**state_dict, "W_enc": rows.T}
        return super().load_state_dict(state_dict, strict, assign)

    def save_model(self, path: str | Path) -> tuple[Path, Path]:
        with staged(Path(path), overwrite=True) as folder:
            weights, config = super().save_model(folder)
        return Path(path, weights.name), Path(path, config.name)


class _SparseConfig(sae_lens.TranscoderConfig):
    @classmethod
    def architecture(cls) -> str:
        return SPARSE_PREFIX + super().architecture()


class _Signed(_Sparse):
    """Keeps the k largest pre-activations, negative ones included."""

    is_signed = True

    def get_activation_fn(self) -> Callable[[Tensor], Tensor]:
        return _KeepLargest(self.cfg.k)


class _SignedConfig(sae_lens.TranscoderConfig):
    @classmethod
    def architecture(cls) -> str:
        return "signed_" + super().architecture()


class _KeepLargest(nn.Module):
    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, z: Tensor) -> Tensor:
        values, indices = z.topk(self.k, sorted=False)
        return torch.zeros_like(z).scatter(-1, indices, values)


class CrossLayer(_Sparse):
    """One layer of a cross-layer transcoder, whose layers are named in its metadata.

    The usual weights are its encoder, and what it writes to its own layer. Its features write
    `W_dec_later` (d_sae, later layers, d_out) to the later ones. With tied decoders that is
    (d_sae, 1, d_out), and each later layer gets it times `decoder_gains` (d_sae, later layers).
    """

    W_dec_later: Tensor | None
    decoder_gains: Tensor | None

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        for name in LATER_DECODERS:
            self.register_parameter(name, None)
        self._mapping: tuple[int, Callable[[], None]] | None = None

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        for name in LATER_DECODERS:
            if name in state_dict and getattr(self, name) is None:
                setattr(self, name, nn.Parameter(torch.empty_like(state_dict[name])))
        return super().load_state_dict(state_dict, strict, assign)

    def guard_mapping(self, require_unchanged: Callable[[], None]) -> None:
        """Call this check before reading `W_dec_later`, for as long as that is a file's mapping."""
        if self.W_dec_later is not None:
            self._mapping = self.W_dec_later.data_ptr(), require_unchanged

    def _require_unchanged_file(self) -> None:
        later = self.W_dec_later
        if self._mapping and later is not None and self._mapping[0] == later.data_ptr():
            self._mapping[1]()

    # Moving, saving and copying read the later decoders too.
    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._require_unchanged_file()
        return super()._apply(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._require_unchanged_file()
        super()._save_to_state_dict(*args)

    def __getstate__(self) -> dict[str, Any]:
        self._require_unchanged_file()
        return super().__getstate__()

    def move_all_but_later_decoders(self, device: str) -> None:
        later, self.W_dec_later = self.W_dec_later, None
        self.to(device).W_dec_later = later

    def later_rows(self, features: Tensor | slice, slot: int) -> Tensor:
        """(features, d_out), like `W_dec`: for the next layer in slot 0, and so on."""
        assert self.W_dec_later is not None
        self._require_unchanged_file()
        decoder, gains = self.W_dec_later, self.decoder_gains
        decoder = decoder[:, slot if gains is None else 0]
        if isinstance(features, slice):
            rows = decoder[features].to(self.W_dec)
        else:
            rows = decoder.index_select(0, features.to(decoder.device)).to(self.W_dec)
        return rows if gains is None else gains[features, slot, None] * rows

    def forward(self, x: Tensor) -> Tensor:
        raise ValueError(
            "This is one layer of a cross-layer transcoder, whose output needs the earlier layers "
            "too. Use `splice` with all of them, or `encode` for this one's features."
        )

    def fold_W_dec_norm(self) -> None:
        raise ValueError("A cross-layer feature has several decoder rows, and so no one norm.")

    def process_state_dict_for_saving(self, state_dict: dict[str, Any]) -> None:
        state_dict |= {name: tensor.contiguous() for name, tensor in state_dict.items()}


class _CrossLayerConfig(sae_lens.TranscoderConfig):
    @classmethod
    def architecture(cls) -> str:
        return CROSS_LAYER_PREFIX + super().architecture()


class _CrossLayerSigned(CrossLayer, _Signed):
    pass


class _CrossLayerSignedConfig(_CrossLayerConfig, _SignedConfig):
    pass


def _variant(prefix: str, mixin: type, stock_name: str) -> Any:
    """A subclass of one of SAELens's, such as `SparseTopKTranscoder`, where pickle can find it."""
    bases = mixin, getattr(sae_lens, stock_name)
    made = globals()[prefix + stock_name] = type(
        prefix + stock_name, bases, {"__module__": __name__}
    )
    return made


CLASSES = {
    _variant(prefix, mixin, name): _variant(prefix, config_mixin, f"{name}Config")
    for prefix, mixin, config_mixin, activations in [
        ("Sparse", _Sparse, _SparseConfig, ["", "TopK", "JumpReLU"]),
        ("Signed", _Signed, _SignedConfig, ["TopK"]),
        ("CrossLayer", CrossLayer, _CrossLayerConfig, ["", "TopK", "JumpReLU"]),
        ("CrossLayerSigned", _CrossLayerSigned, _CrossLayerSignedConfig, ["TopK"]),
    ]
    for name in [
        f"{activation}{skip}Transcoder" for activation in activations for skip in ("", "Skip")
    ]
}
"""Each class of ours, with its config's."""
