"""What each format version wrote must go on opening. Never write the files in `stored/` again."""

import json
import shutil
from pathlib import Path

import pytest
import sae_lens
import torch
from safetensors.torch import load_file

import sae_lens_transcoders as slt

from support import tiny
from support.corpus import conversations, prose, write_jsonl
from support.runs import watch_updates
from support.truth import release_transcoder

STORED = Path(__file__).parent / "stored"


def the_stored_run(**changes):
    tiny.save_model("llama", "model")
    tools = [{"name": "look", "description": "Look at one of the things that are out there"}]
    rows = [row | {"tools": tools} for row in conversations(2)]
    sae = slt.BatchTopKTrainingTranscoderConfig(
        d_sae=16, k=2, domain_dataset_path=write_jsonl(Path("tools.jsonl"), rows)
    )
    return sae_lens.LanguageModelSAERunnerConfig(
        sae=sae,
        model_name="model",
        hook_name="blocks.1.mlp",
        dataset_path=write_jsonl(Path("prose.jsonl"), prose(20)),
        training_tokens=256,
        train_batch_size_tokens=32,
        context_size=16,
        n_sequences_in_buffer=2,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        **changes,
    )


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_checkpoint_loads_and_its_next_step_is_adams(version):
    """All versions hold the same run, whose state can be read directly from the first."""
    stored = slt.load_transcoder(STORED / version / "checkpoint")
    assert stored(torch.ones(32)).sum().item() == pytest.approx(1.29507, abs=1e-4)
    tensors = load_file(STORED / "1/checkpoint/training_state.safetensors")
    state = json.loads(
        (STORED / "1/checkpoint/training_state.json").read_text(),
        object_hook=lambda node: tensors.get(node.get("__tensor__"), node),
    )["trainers"]["1"]

    cfg = the_stored_run(resume_from_checkpoint=STORED / version / "checkpoint")
    runner, steps = sae_lens.LanguageModelSAETrainingRunner(cfg), []
    trainer = runner.trainers[1]
    gradients = watch_updates(trainer)
    trainer.optimizer.register_step_post_hook(
        lambda *_: steps.append(
            {n: w.detach().clone() for n, w in trainer.module.named_parameters()}
        )
    )
    runner.run()
    done = state["n_steps"]
    assert len(steps) == 8 - done > 0
    for name, weight in steps[0].items():
        moments, gradient = state["adam"][name], gradients[0][name]
        mean = (0.9 * moments["exp_avg"] + 0.1 * gradient) / (1 - 0.9 ** (done + 1))
        square = (0.999 * moments["exp_avg_sq"] + 0.001 * gradient**2) / (1 - 0.999 ** (done + 1))
        rate = cfg.lr * state["step_sizes"][name] / (1 + done / 32) ** 0.5
        change, expected = weight - state["weights"][name], -rate * mean / (square.sqrt() + 1e-15)
        assert (change - expected).norm() < 0.01 * expected.norm(), name


def test_a_checkpoint_with_a_fingerprint_and_seen_prefixes_resumes():
    """The result was recorded with the checkpoint, from the run that was not broken."""
    stored = slt.load_transcoder(STORED / "3/checkpoint")
    assert slt.splice(tiny.model("llama"), stored)
    cfg = the_stored_run(resume_from_checkpoint=STORED / "3/checkpoint")
    cfg.sae.domain_fraction, cfg.training_tokens = 0.5, 1024
    resumed = sae_lens.LanguageModelSAETrainingRunner(cfg).run()
    assert resumed(torch.ones(32)).sum().item() == pytest.approx(-1.37272, abs=1e-4)
    assert resumed.cfg.metadata.training_architecture_details["no_bos_fraction"] == 0
    assert resumed.cfg.metadata.model_fingerprint == stored.cfg.metadata.model_fingerprint


def test_a_run_from_before_no_bos_fraction_resumes_twice_with_the_same_settings():
    def resumed(checkpoint, **changes):
        cfg = the_stored_run(resume_from_checkpoint=checkpoint, output_path=None, **changes)
        cfg.sae.domain_fraction, cfg.training_tokens = 0.5, 1024
        return sae_lens.LanguageModelSAETrainingRunner(cfg).run()

    resumed(STORED / "3/checkpoint", n_checkpoints=7)
    again = resumed(min(Path("checkpoints").glob("*/*")))
    assert again(torch.ones(32)).sum().item() == pytest.approx(-1.37272, abs=1e-4)


def test_a_vector_and_a_note_keep_their_models_fingerprint():
    vector = slt.Vector.load(STORED / "3/vector.safetensors")
    transcoder = slt.load_transcoder(STORED / "3/converted.pt")
    for use, what in ((slt.add_vector, vector), (slt.splice, transcoder)):
        assert use(tiny.model("llama"), what)
        with pytest.raises(ValueError, match="has other weights"):
            use(tiny.model("llama", seed=1), what)


def test_a_vector_loads():
    vector = slt.Vector.load(STORED / "1/vector.safetensors")
    assert (vector.values.tolist(), vector.layer, vector.model_name) == ([0, 1, 2], 3, "model")


def test_the_note_in_a_converted_file_is_read():
    metadata = slt.load_transcoder(STORED / "1/converted.pt").cfg.metadata
    assert (metadata.model_name, metadata.context_size) == ("org/model", 77)


def test_an_index_opens_and_takes_more_text():
    shutil.copytree(STORED / "1/index", "index")
    model, transcoder = tiny.model("llama"), release_transcoder(k=2, d_sae=6)[0]
    model.tokenizer = tiny.tokenizer()
    stored, fresh = (
        slt.FeatureIndex.load("index"),
        slt.index_features(model, transcoder, prose(3), "fresh"),
    )
    assert stored.search("the") and [c.histogram for c in stored] == [c.histogram for c in fresh]
    longer, fresh = (slt.index_features(model, transcoder, prose(9), f) for f in ("index", "fresh"))
    assert longer.sources == fresh.sources != stored.sources
    assert [card.histogram for card in longer] == [card.histogram for card in fresh]


def test_annotations_load():
    graph = slt.Graph.load(STORED / "1").with_annotations(STORED / "1/annotations.json")
    assert graph.groups == {"Two": graph.features[:2]} and graph.label(graph.pinned[0]) == "Out"


def test_a_graph_loads_and_can_be_checked():
    graph, model = slt.Graph.load(STORED / "1"), tiny.model("llama")
    assert ("".join(graph.tokens), graph.targets[0].label[:3]) == ("Save", '"a"')
    target = graph.nodes[0]
    total = graph.weights[0].sum().item() + target.bias + target.omitted
    assert total == pytest.approx(target.activation, abs=1e-4)
    model.tokenizer = tiny.tokenizer()
    transcoders = [release_transcoder(n, k=3, seed=n)[0] for n in (1, 3)]
    assert slt.intervene(model, transcoders, graph, graph.features[0]).measured != 0


def the_top_k_run(**changes):
    cfg = the_stored_run(**changes)
    cfg.sae, cfg.training_tokens = slt.TopKTrainingTranscoderConfig(d_sae=16, k=2), 1024
    return cfg


def test_a_checkpoint_with_constraints_and_contexts_without_bos_resumes():
    """The result was recorded with the checkpoint, from the run that was not broken."""
    cfg = the_top_k_run(resume_from_checkpoint=STORED / "5/checkpoint")
    resumed = sae_lens.LanguageModelSAETrainingRunner(cfg).run()
    assert resumed(torch.ones(32)).sum().item() == pytest.approx(-3.47299, abs=1e-4)


def the_cross_layer_run(tied, **changes):
    cfg = the_stored_run(**changes)
    cfg.sae = slt.JumpReLUTrainingTranscoderConfig(
        d_sae=8, target_l0=2, layers=[0, 1, 2], cross_layer=True, tied_decoders=tied
    )
    return cfg


def spliced_sum(transcoders):
    with slt.hooked(model := tiny.model("llama"), slt.splice(model, transcoders)):
        return model(torch.arange(6)[None]).logits[0, -1, :9].sum().item()


def test_cross_layer_transcoders_load_and_their_checkpoint_resumes():
    """The results were recorded with the files, from runs that were not broken."""
    assert spliced_sum(slt.load_transcoders(STORED / "4/cross-layer")) == pytest.approx(
        -1.55254, abs=1e-4
    )
    cfg = the_cross_layer_run(True, resume_from_checkpoint=STORED / "4/checkpoint")
    resumed = sae_lens.LanguageModelSAETrainingRunner(cfg).run()
    assert spliced_sum(resumed) == pytest.approx(-1.63398, abs=1e-4)
