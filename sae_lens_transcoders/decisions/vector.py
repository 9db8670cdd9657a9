"""A direction in the residual stream that can be saved, and added to new prompts."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from sae_lens_transcoders.files import require_known_version, staged_file
from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.models.identity import IDENTITY_KEYS, ModelIdentity
from sae_lens_transcoders.models.points import Hook
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.replacement.positions import PositionRule, Positions

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Vector:
    """The mean difference, clean minus corrupt, of the input of block `layer`: (d_model,)."""

    values: Tensor
    layer: int
    model_name: str = ""
    model_revision: str | None = None
    model_type: str | None = None
    model_fingerprint: str | None = None

    def __post_init__(self) -> None:
        if self.values.ndim != 1:
            raise ValueError(f"A vector is (d_model,), not {tuple(self.values.shape)}.")

    @property
    def direction(self) -> Tensor:
        """(d_model,), of length one."""
        return self.values / self.values.norm()

    def require_own_model(self, model: ModelAdapter) -> None:
        require_vector_layer(model, self.layer)
        model.require_unprocessed(model.block(self.layer))
        if (width := model.d_model) != len(self.values):
            raise ValueError(f"The vector has width {len(self.values)}, and the model {width}.")
        ModelIdentity.from_metadata(vars(self)).require(model, self.layer, "The vector")

    def save(self, path: str | Path) -> None:
        """As a safetensors file."""
        facts = {"format_version": FORMAT_VERSION, "layer": self.layer, "model": self.model_name}
        facts |= {key: value for key in IDENTITY_KEYS[1:] if (value := getattr(self, key))}
        with staged_file(Path(path).expanduser(), overwrite=True) as file:
            save_file(
                {"vector": self.values.contiguous()}, file, {k: str(v) for k, v in facts.items()}
            )

    @classmethod
    def load(cls, path: str | Path) -> Vector:
        """From a file that `save` or `explain` wrote."""
        if Path(path).expanduser().is_dir():
            raise IsADirectoryError(f"{path} is a folder. Name the vector's file in it.")
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                facts, values = file.metadata(), file.get_tensor("vector").clone()
            version, layer = int(facts["format_version"]), int(facts["layer"])
            vector = cls(values, layer, facts["model"], *map(facts.get, IDENTITY_KEYS[1:]))
        except (KeyError, SafetensorError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a saved vector: {error!r}") from None
        require_known_version(version, FORMAT_VERSION, path)
        return vector


def require_vector_layer(model: ModelAdapter, layer: int) -> None:
    if not 1 <= layer < model.n_layers:
        raise ValueError(f"The layer must be from 1 to {model.n_layers - 1}, not {layer}.")


def add_vector(
    model: nn.Module,
    vector: Vector,
    scale: float | Tensor = 1.0,
    positions: Positions = "prompt_end",
) -> list[Hook]:
    """Hooks that add `scale` times the vector to the residual stream; -1 takes it away.

    `scale` may be a tensor (batch,), and `positions` is as for `steer`.
    """
    replacement = ReplacementModel(model)
    vector.require_own_model(replacement.adapter)
    rule = PositionRule(replacement.adapter, positions)
    push = torch.as_tensor(scale).cpu().reshape(-1, 1, 1) * vector.values.cpu()

    def add(residual: Tensor) -> Tensor:
        if len(push) not in (1, len(residual)):
            raise ValueError(
                f"There are {len(push)} scales, but the batch has {len(residual)} rows."
            )
        pushed = (residual + push.to(residual.device)).to(residual.dtype)
        mask = rule.mask(replacement.tracker.current.inputs, residual.shape)
        return pushed.where(mask[..., None].to(residual.device), residual)

    return replacement.named([(replacement.adapter.block(vector.layer).input, add)])
