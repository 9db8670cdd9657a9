"""The settings of a transcoder run. SAELens's command line makes a flag of each field."""

# simple_parsing sees through `Annotated` only in annotations that are strings.
from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from sae_lens import TrainingSAEConfig
from sae_lens.config import json_dict
from sae_lens.saes.sae import SAEMetadata
from simple_parsing import field as flag
from simple_parsing import list_field

from sae_lens_transcoders.data.chat import DEFAULT_DATE
from sae_lens_transcoders.ops.statistics import OUTLIER_FACTOR
from sae_lens_transcoders.training.resume_rules import Free, Indirect, MustMatch, Recipe

_ZERO_ON_THE_COMMAND_LINE = {"custom_args": {"default": 0}}
"""Overrides the widths of 512 and 1,024 that SAELens's command line gives every architecture."""
_TRUE_IF_BARE = {"custom_args": {"const": True}}
"""An optional flag without a value, such as `--cross_layer`, would otherwise be read as None."""


@dataclass(kw_only=True)
class TrainingTranscoderConfig(TrainingSAEConfig):
    """What all transcoder architectures share.

    Args:
        d_in: Taken from the model.
        d_sae: The number of features; 0 means 16 for each channel of the model. Fine-tuning keeps
            the number that it starts with.
        layers: Train these layers from one pass of the model, in place of hook_name's one.
        cross_layer: Make `layers` one cross-layer transcoder, whose features also write to all of
            its later layers. d_sae and k are each layer's. Off unless fine-tuning such a one.
        tied_decoders: With cross_layer, a feature's later layers share one decoder row, and each
            has only a gain of its own.
        skip_connection: Add x W_skip^T to the output. Off unless fine-tuning one that has it.
        init: "data" draws features from real tokens, whitens the input while training and
            calibrates the biases. "biases" only sets b_dec = mean y and b_enc = -mean x W_enc^T.
            "none" starts the biases at zero.
        calibration_tokens: How many tokens the means and the whitening are measured on.
        revive_dead_features: Restart features that have not fired for dead_feature_window steps.
            On, except in fine-tuning, where it would give their numbers new meanings.
        outlier_factor: Leave out tokens whose residual stream or MLP output is this many times the
            median in norm (attention sinks). `inf` keeps them.
        no_bos_fraction: The share of packed text that is read without BOS in spite of prepend_bos,
            so that the transcoder also serves prompts that have none.
        allow_other_model: Fine-tune or resume on a model other than the transcoder's own.
        domain_dataset_path: Domain text or conversations to mix into dataset_path.
        domain_fraction: The domain's share of the tokens that are trained on; by default 0.01.
        sources: More corpora, each as JSON with `path`, `weight` (its share of the tokens) and
            optionally `name`, `subset`, `split` and `bad_rows`. dataset_path takes what is left;
            without it, the weights are relative.
        eval_dataset_paths: Held-out data to evaluate on. Domain rows that repeat it are left out.
        exclude_prompts_paths: Probe prompts or pairs. All rows that repeat them are left out.
        template_date: What a chat template takes for today, as in 2026-05-05.
        checkpoint_every_minutes: Keep one recent checkpoint, renewed this often; 0 for none.
    """

    d_in: MustMatch[int] = field(default=0, metadata=_ZERO_ON_THE_COMMAND_LINE)
    d_sae: MustMatch[int] = field(default=0, metadata=_ZERO_ON_THE_COMMAND_LINE)
    layers: Indirect[list[int]] = list_field()
    cross_layer: MustMatch[bool | None] = field(default=None, metadata=_TRUE_IF_BARE)
    tied_decoders: MustMatch[bool | None] = field(default=None, metadata=_TRUE_IF_BARE)
    skip_connection: MustMatch[bool | None] = field(default=None, metadata=_TRUE_IF_BARE)
    init: MustMatch[Literal["data", "biases", "none"]] = "data"
    calibration_tokens: Recipe[int] = 16_384
    revive_dead_features: Recipe[bool | None] = field(default=None, metadata=_TRUE_IF_BARE)
    outlier_factor: MustMatch[float] = OUTLIER_FACTOR
    no_bos_fraction: MustMatch[float] = 0.25
    allow_other_model: Free[bool] = False

    domain_dataset_path: Recipe[str | None] = None
    domain_fraction: Indirect[float | None] = None
    sources: Recipe[list[Any]] = flag(default_factory=list, type=json_dict, nargs="*")
    eval_dataset_paths: Recipe[list[str]] = list_field()
    exclude_prompts_paths: Recipe[list[str]] = list_field()
    template_date: MustMatch[str] = DEFAULT_DATE
    checkpoint_every_minutes: Free[float] = 15.0

    # SAELens's own, repeated only to let a resume change them.
    dtype: Free[str] = "float32"
    device: Free[str] = "cpu"
    metadata: Free[SAEMetadata] = field(default_factory=SAEMetadata)

    # SAELens's settings for autoencoders, which a transcoder has no use for.
    apply_b_dec_to_input: MustMatch[bool] = False
    decoder_init_norm: Free[float | None] = flag(default=None, cmd=False)

    def __post_init__(self) -> None:
        require(not self.apply_b_dec_to_input, "apply_b_dec_to_input does not fit a transcoder")
        require(
            self.normalize_activations == self.reshape_activations == "none",
            "normalize_activations and reshape_activations must be 'none': see `init`",
        )
        require(self.init in ("data", "biases", "none"), "init must be data, biases or none")
        require(self.d_sae >= 0, "d_sae must not be negative")
        require(self.calibration_tokens >= 2, "calibration_tokens must be at least 2")
        require(self.outlier_factor > 1, "outlier_factor must be above 1")
        require(0 <= self.no_bos_fraction <= 1, "no_bos_fraction must be 0 to 1")
        require(self.checkpoint_every_minutes >= 0, "checkpoint_every_minutes must not be negative")
        for name in ("layers", "sources", "eval_dataset_paths", "exclude_prompts_paths"):
            require(not isinstance(getattr(self, name), str | int | dict), f"{name} must be a list")
        self.layers = sorted(set(self.layers))

    def get_training_architecture_details(self) -> dict[str, Any]:
        # SAELens would look for an inference class of the same name, and BatchTopK has none.
        return {}


@dataclass(kw_only=True)
class ReLUTrainingTranscoderConfig(TrainingTranscoderConfig):
    """A ReLU transcoder with a sparsity penalty. Fine-tuning keeps the one it had.

    Args:
        penalty: "l1", the default, penalises s = activation x decoder norm / the spread of y.
            "tanh" penalises tanh(8 s) / 8, which shrinks strong activations less.
        l1_coefficient: The weight of either penalty, beside the share of variance left
            unexplained; by default 0.1.
        l1_warm_up_steps: Steps over which the weight rises from zero; by default, the first
            twentieth of the run.
        target_l0: Keep tuning the weight, so that this many features fire on a token. If too few
            do even with a small weight, the encoder's biases are lifted.
    """

    penalty: MustMatch[str | None] = None
    l1_coefficient: Recipe[float | None] = None
    l1_warm_up_steps: Recipe[int | None] = None
    target_l0: MustMatch[float | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.penalty in (None, "l1", "tanh"), "penalty must be l1 or tanh")
        require(
            self.l1_coefficient is None or self.l1_coefficient > 0,
            "l1_coefficient must be positive",
        )
        require((self.l1_warm_up_steps or 0) >= 0, "l1_warm_up_steps must not be negative")
        require(self.target_l0 is None or self.target_l0 > 0, "target_l0 must be positive")

    @classmethod
    def architecture(cls) -> str:
        return "transcoder"


@dataclass(kw_only=True)
class TopKTrainingTranscoderConfig(TrainingTranscoderConfig):
    """A transcoder that keeps each token's k largest pre-activations.

    Args:
        k: By default 100, as in SAELens, or that of the transcoder being fine-tuned.
        signed: Keep negative values among the k. Off unless fine-tuning one that does. The result
            needs this plugin to load.
    """

    k: MustMatch[int | None] = None
    signed: MustMatch[bool | None] = field(default=None, metadata=_TRUE_IF_BARE)

    @classmethod
    def architecture(cls) -> str:
        return "topk_transcoder"


@dataclass(kw_only=True)
class BatchTopKTrainingTranscoderConfig(TrainingTranscoderConfig):
    """A transcoder that keeps a batch's largest activations. It is saved as JumpReLU.

    Args:
        k: The mean number for a token. By default 100, or that of the transcoder being fine-tuned.
    """

    k: MustMatch[int | None] = None

    @classmethod
    def architecture(cls) -> str:
        return "batchtopk_transcoder"


@dataclass(kw_only=True)
class JumpReLUTrainingTranscoderConfig(TrainingTranscoderConfig):
    """A transcoder whose features each learn a threshold, below which they are zero.

    Args:
        target_l0: The mean number of features on a token. By default 100. In fine-tuning, the
            transcoder's own target or, if it records none, the L0 that it has on this data.
    """

    target_l0: MustMatch[float | None] = None

    @classmethod
    def architecture(cls) -> str:
        return "jumprelu_transcoder"


CONFIGS = (
    ReLUTrainingTranscoderConfig,
    TopKTrainingTranscoderConfig,
    BatchTopKTrainingTranscoderConfig,
    JumpReLUTrainingTranscoderConfig,
)


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(f"{complaint}.")
