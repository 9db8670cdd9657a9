"""The public names. The package hands them out from here, on first use."""

from sae_lens_transcoders.data import samples
from sae_lens_transcoders.data.pairs import Pair, build_pairs, read_pairs
from sae_lens_transcoders.decisions.ablations import ablate_direction, ablate_scaffold
from sae_lens_transcoders.decisions.attribution import Attribution, split_write
from sae_lens_transcoders.decisions.causal import (
    choose_layer,
    formation,
    patching_sweep,
    score_vector,
)
from sae_lens_transcoders.decisions.contrast import Contrast
from sae_lens_transcoders.decisions.logs import score_turns
from sae_lens_transcoders.decisions.mechanism import dissect
from sae_lens_transcoders.decisions.vector import Vector, add_vector
from sae_lens_transcoders.evaluation.evaluate import SetEvaluation, evaluate
from sae_lens_transcoders.evaluation.layers import Evaluation
from sae_lens_transcoders.formats.conversion import convert, save_release
from sae_lens_transcoders.formats.loading import load_transcoder, load_transcoders
from sae_lens_transcoders.graphs.checking import intervene
from sae_lens_transcoders.graphs.heads import split_edge
from sae_lens_transcoders.graphs.targets import Margin, Preactivation
from sae_lens_transcoders.models.identity import allow_other_model
from sae_lens_transcoders.models.loading import load_model
from sae_lens_transcoders.plugin import register_releases
from sae_lens_transcoders.replacement.interventions import (
    ablate,
    scale_features,
    set_features,
    steer,
    swap_features,
)
from sae_lens_transcoders.replacement.model import hooked
from sae_lens_transcoders.replacement.reading import read_features
from sae_lens_transcoders.replacement.splicing import splice
from sae_lens_transcoders.report.pages import (
    FeatureIndex,
    Graph,
    attribute,
    check_fix,
    explain,
    index_features,
    profile_features,
    trace_circuit,
    why,
)
from sae_lens_transcoders.training.config import (
    BatchTopKTrainingTranscoderConfig,
    JumpReLUTrainingTranscoderConfig,
    ReLUTrainingTranscoderConfig,
    TopKTrainingTranscoderConfig,
)
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner
from sae_lens_transcoders.transcoders.metadata import layer_of
from sae_lens_transcoders.transcoders.sets import TranscoderSet
