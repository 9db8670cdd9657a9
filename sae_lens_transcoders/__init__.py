"""MLP transcoders for SAELens and TransformerLens.

Python imports this module at start-up, through `sae_lens_transcoders.pth`, so it stays light: each
public name is imported when it is first used.
"""

from sae_lens_transcoders import autoload

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from sae_lens_transcoders.analysis.evaluation import Evaluation as Evaluation
    from sae_lens_transcoders.analysis.evaluation import evaluate as evaluate
    from sae_lens_transcoders.analysis.hooks import splice as splice
    from sae_lens_transcoders.formats.loading import load_transcoder as load_transcoder
    from sae_lens_transcoders.models.loading import load_model as load_model
    from sae_lens_transcoders.models.running import hooked as hooked
    from sae_lens_transcoders.training.config import (
        BatchTopKTrainingTranscoderConfig as BatchTopKTrainingTranscoderConfig,
    )
    from sae_lens_transcoders.training.config import (
        ReLUTrainingTranscoderConfig as ReLUTrainingTranscoderConfig,
    )
    from sae_lens_transcoders.training.config import (
        TopKTrainingTranscoderConfig as TopKTrainingTranscoderConfig,
    )
    from sae_lens_transcoders.training.runner import (
        TranscoderTrainingRunner as TranscoderTrainingRunner,
    )

_HOMES = {
    "BatchTopKTrainingTranscoderConfig": "training.config",
    "Evaluation": "analysis.evaluation",
    "ReLUTrainingTranscoderConfig": "training.config",
    "TopKTrainingTranscoderConfig": "training.config",
    "TranscoderTrainingRunner": "training.runner",
    "evaluate": "analysis.evaluation",
    "hooked": "models.running",
    "load_model": "models.loading",
    "load_transcoder": "formats.loading",
    "splice": "analysis.hooks",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


autoload.arm()
