"""MLP transcoders for SAELens and TransformerLens.

Python imports this module at start-up, through `sae_lens_transcoders.start`, so it stays light: the
public names come from `api`, which is imported when one of them is first used.
"""

from sae_lens_transcoders import autoload

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from sae_lens_transcoders.api import *  # noqa: F403

__all__ = [
    "Attribution",
    "BatchTopKTrainingTranscoderConfig",
    "Contrast",
    "Evaluation",
    "FeatureIndex",
    "Graph",
    "JumpReLUTrainingTranscoderConfig",
    "Margin",
    "Pair",
    "Preactivation",
    "ReLUTrainingTranscoderConfig",
    "SetEvaluation",
    "TopKTrainingTranscoderConfig",
    "TranscoderSet",
    "TranscoderTrainingRunner",
    "Vector",
    "ablate",
    "ablate_direction",
    "ablate_scaffold",
    "add_vector",
    "allow_other_model",
    "attribute",
    "build_pairs",
    "check_fix",
    "choose_layer",
    "convert",
    "dissect",
    "evaluate",
    "explain",
    "formation",
    "hooked",
    "index_features",
    "intervene",
    "layer_of",
    "load_model",
    "load_transcoder",
    "load_transcoders",
    "patching_sweep",
    "profile_features",
    "read_features",
    "read_pairs",
    "register_releases",
    "samples",
    "save_release",
    "scale_features",
    "score_turns",
    "score_vector",
    "set_features",
    "splice",
    "split_edge",
    "split_write",
    "steer",
    "swap_features",
    "trace_circuit",
    "why",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sae_lens_transcoders import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__


autoload.arm()
