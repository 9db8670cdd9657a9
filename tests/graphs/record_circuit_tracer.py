"""Write circuit_tracer.safetensors: its graphs for `support/peer_cases.py`, all features expanded.

Run this from `tests/`, in circuit-tracer's own environment: python -m graphs.record_circuit_tracer
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from circuit_tracer import attribute
from circuit_tracer.graph import compute_graph_scores, prune_graph
from circuit_tracer.replacement_model.replacement_model_transformerlens import (
    TransformerLensReplacementModel,
)
from circuit_tracer.transcoder.activation_functions import JumpReLU, TopK
from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
from circuit_tracer.transcoder.single_layer_transcoder import SingleLayerTranscoder, TranscoderSet
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformer_lens import HookedTransformerConfig
from transformer_lens.pretrained import weight_conversions
from transformers import PreTrainedTokenizerFast

from support import peer_cases as cases


def transcoder_set(weights_by_layer, k):
    """From weights as in the release's files, with an optional `threshold` and `W_skip`."""
    layers = {}
    for layer, weights in enumerate(weights_by_layer):
        weights, (n_features, d_model) = dict(weights), weights["W_enc"].shape
        threshold = weights.pop("threshold", None)
        activation = TopK(k) if k else torch.relu if threshold is None else JumpReLU(threshold)
        options = {"skip_connection": "W_skip" in weights, "dtype": torch.float32}
        layers[layer] = SingleLayerTranscoder(d_model, n_features, activation, layer, **options)
        layers[layer].load_state_dict(weights, strict=False)
    return TranscoderSet(layers, "mlp.hook_in", "mlp.hook_out")


def transcoders_of(kind):
    if kind != "cross-layer":
        weights = [cases.weights(kind, layer) for layer in range(cases.N_LAYERS)]
        return transcoder_set(weights, cases.K * (kind == "topk"))
    with TemporaryDirectory() as folder:
        cases.save_cross_layer(folder)
        return load_clt(folder, *cases.HOOKS, dtype=torch.float32, lazy_decoder=False)


def lens_model(name, transcoders):
    shared = {
        "d_model": cases.D,
        "n_layers": cases.N_LAYERS,
        "d_head": 4,
        "n_ctx": 16,
        "d_vocab": 32,
    }
    own = {"act_fn": "gelu_new", "normalization_type": "LN"}
    if name == "llama":
        own = {"act_fn": "silu", "normalization_type": "RMS", "eps": 1e-6, "gated_mlp": True}
        own |= {"d_mlp": 24, "n_key_value_heads": 2, "positional_embedding_type": "rotary"}
        own |= {"rotary_dim": 4, "final_rms": True}
    cfg = HookedTransformerConfig(**shared, **own, device="cpu")
    model = TransformerLensReplacementModel(cfg)
    convert = getattr(weight_conversions, f"convert_{name}_weights")
    model.load_state_dict(convert(cases.model(name), cfg), strict=False)
    model._configure_replacement_model(transcoders)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, "0"))
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="0")
    return model


def main():
    recorded = {}
    for name, kind in ((name, kind) for name in cases.MODELS for kind in cases.KINDS):
        model = lens_model(name, transcoders_of(kind))
        graph = attribute(cases.TOKENS, model, batch_size=16)
        n_features, n_logits = len(graph.selected_features), len(graph.logit_targets)
        matrix = graph.adjacency_matrix[:, :-n_logits]
        parts = {
            "features": graph.active_features[graph.selected_features],
            "logits": torch.tensor([target.vocab_idx for target in graph.logit_targets]),
            "edges": torch.cat([matrix[-n_logits:], matrix[:n_features]]),
            "scores": torch.tensor(compute_graph_scores(graph)),
            "kept": prune_graph(graph).node_mask[:-n_logits],
        }
        recorded |= {f"{name}/{kind}/{key}": value.contiguous() for key, value in parts.items()}
    save_file(recorded, Path(__file__).with_name("circuit_tracer.safetensors"))


if __name__ == "__main__":
    main()
