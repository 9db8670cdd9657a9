"""Which model a transcoder or a vector belongs to. Any other gives plausible wrong numbers."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from sae_lens import Transcoder
from torch import nn
from transformer_lens.tools.model_registry.api import get_model_architecture
from transformers import AutoConfig

from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.models.fingerprint import fingerprint, has_fingerprint
from sae_lens_transcoders.models.kinds import adapt, family_of_class
from sae_lens_transcoders.models.loading import hub_name, pinned
from sae_lens_transcoders.transcoders.metadata import layer_of

IDENTITY_KEYS = ("model_name", "model_revision", "model_type", "model_fingerprint")
"""In a transcoder's metadata, in the order of `ModelIdentity`'s fields."""
ALLOWING_CALL = "call sae_lens_transcoders.allow_other_model(model)"
ALLOWING_FLAG = "pass --allow_other_model"
_ALLOWED = "_allows_other_models"


@dataclass(frozen=True)
class ModelIdentity:
    """Any field may be unknown. Models are compared by fingerprint, or failing that by family."""

    name: str | None = None
    revision: str | None = None
    """The commit on the hub."""
    family: str | None = None
    """The `model_type` of its Hugging Face text config."""
    fingerprint: str | None = None

    @classmethod
    def of(cls, model: ModelAdapter, n_layers: int) -> ModelIdentity:
        """For something that depends on the first `n_layers` blocks."""
        weights = fingerprint(model, n_layers)
        return cls(model.name, model.revision, model.family, weights)

    @classmethod
    def from_metadata(cls, metadata: Any) -> ModelIdentity:
        return cls(*(str(value) if (value := metadata.get(k)) else None for k in IDENTITY_KEYS))

    def to_metadata(self) -> dict[str, str | None]:
        return dict(zip(IDENTITY_KEYS, vars(self).values(), strict=True))

    def revision_for(self, name: str) -> str | None:
        """The revision at which to load the model of that name, if it is this one."""
        return self.revision if self.name and hub_name(self.name) == name else None

    @property
    def loading_call(self) -> str:
        revision = f', revision="{self.revision}"' if self.revision else ""
        return f'sae_lens_transcoders.load_model("{self.name or "NAME"}"{revision})'

    def require(
        self, model: ModelAdapter, n_layers: int, what: str, remedy: str = ALLOWING_CALL
    ) -> None:
        """Refuses any other model, unless `allow_other_model` was called on it."""
        if vars(model.root).get(_ALLOWED):
            return
        given = ModelIdentity(model.name, model.revision, model.family)
        self.require_family(given, what, remedy)
        if self.fingerprint and not has_fingerprint(model, n_layers, self.fingerprint):
            raise self._refusal(what, f"{given} has other weights", remedy)
        if not self.fingerprint and self._is_other_commit(given):
            raise self._refusal(what, f"this is {given}", remedy)

    def _is_other_commit(self, given: ModelIdentity) -> bool:
        """Results from before version 0.3 name a branch, if any, and have no fingerprint."""
        if not (given.name and given.revision and (branch := self.revision_for(given.name))):
            return False
        with suppress(OSError):  # if the cache lacks it, this model was not loaded from it
            options = {"revision": branch, "local_files_only": True}
            return pinned(given.name, options)["revision"] != given.revision
        return True

    def require_family(self, given: ModelIdentity, what: str, remedy: str) -> None:
        """The part of the check that needs no weights."""
        own = self.family or (self.name and self.name != given.name and _family_named(self.name))
        if own and given.family and own != given.family:
            raise self._refusal(what, f"{given} is a {given.family} model, not a {own} one", remedy)

    def _refusal(self, what: str, cause: str, remedy: str) -> ValueError:
        # A vector keeps only the folder's name of a local model, which is not enough to load it.
        can_load = self.name and (self.revision or "/" in self.name or Path(self.name).exists())
        advice = f" Its own model is {self.loading_call}." if can_load else ""
        return ValueError(
            f"{what} is for {self}, and {cause}.{advice} To use this one on purpose, {remedy}."
        )

    def __str__(self) -> str:
        return (self.name or "an unnamed model") + (
            f" at revision {self.revision[:10]}" if self.revision else ""
        )


def require_own_model(
    model: ModelAdapter, transcoder: Transcoder, remedy: str = ALLOWING_CALL
) -> None:
    own = ModelIdentity.from_metadata(transcoder.cfg.metadata)
    own.require(model, (layer_of(transcoder) or 0) + 1, "The transcoder", remedy)


def allow_other_model[AModel: nn.Module](model: AModel) -> AModel:
    """Let this model take transcoders and vectors that were made for another, and return it.

    That is a study of its own, such as trying a base model's transcoder on a fine-tuned model.
    """
    vars(adapt(model).root)[_ALLOWED] = True
    return model


@cache
def _family_named(name: str) -> str | None:
    """For files that give only a name. It asks no server, since many such models are gated."""
    name = hub_name(name)
    with suppress(OSError, ValueError):
        return AutoConfig.from_pretrained(name, local_files_only=True).get_text_config().model_type
    return family_of_class(get_model_architecture(name))
