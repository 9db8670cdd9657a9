"""No setting, ours or SAELens's, can escape the check of a resume."""

from dataclasses import dataclass, fields

import pytest
from sae_lens import LanguageModelSAERunnerConfig

from sae_lens_transcoders.training import checkpoints
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner
from sae_lens_transcoders.training.settings import RunSettings

from support.runs import TopK, train, whole_checkpoints

TRANSLATED = {"dtype", "n_batches_in_buffer"}  # into sae.dtype and n_sequences_in_buffer
REFUSED = {"hook_head_index", "model_kwargs"}
WITHOUT_EFFECT = {
    *("model_class_name", "hook_eval", "dataset_trust_remote_code", "is_dataset_tokenized"),
    *("prefetch_llm_batches", "compile_llm", "llm_compilation_mode", "compile_sae"),
    *("sae_compilation_mode", "dead_feature_threshold", "n_batches_for_norm_estimate"),
    *("verbose", "sae_lens_version", "sae_lens_training_version"),
}


def test_every_setting_of_sae_lens_is_accounted_for():
    """A new one needs a field in `RunSettings`, or a place in one of the sets above."""
    theirs, ours = (
        {f.name for f in fields(c)} for c in (LanguageModelSAERunnerConfig, RunSettings)
    )
    assert ours <= theirs
    assert theirs - ours == TRANSLATED | REFUSED | WITHOUT_EFFECT


def test_a_new_field_that_names_no_rule_must_match(settings_for):
    @dataclass(kw_only=True)
    class Extended(TopK):
        novelty: int = 1

    def cfg(novelty, **changes):
        return settings_for(Extended(d_sae=64, k=4, novelty=novelty), output_path=None, **changes)

    train(cfg(1, n_checkpoints=1))
    (checkpoint,) = whole_checkpoints()
    train(cfg(1, resume_from_checkpoint=checkpoint))
    with pytest.raises(ValueError, match="novelty was 1, now 2"):
        train(cfg(2, resume_from_checkpoint=checkpoint))


@pytest.mark.parametrize(
    ("sae", "changes", "expected"),
    [
        ({}, {"seed": 1}, {"identity": {"seed"}}),
        ({"k": 9}, {}, {"identity": {"k"}}),
        ({}, {"hook_name": "blocks.2.mlp"}, {"identity": {"layers"}}),
        ({"domain_fraction": 0.5}, {}, {"identity": {"shares"}}),
        ({}, {"lr_warm_up_steps": 3}, {"recipe": {"lr_warm_up_steps"}}),
        ({"calibration_tokens": 512}, {}, {"recipe": {"calibration_tokens"}}),
        ({"checkpoint_every_minutes": 1}, {"dtype": "bfloat16", "n_eval_batches": 1}, {}),
    ],
)
def test_a_setting_is_compared_as_its_rule_says(sae, changes, expected, settings_for, files):
    domain = {"domain_dataset_path": files["tools"]}
    cfgs = settings_for(domain), settings_for(domain | sae, **changes)
    plans = [TranscoderTrainingRunner(cfg).plan for cfg in cfgs]
    for part in ("identity", "recipe"):
        before, after = map(getattr(checkpoints, part), plans)
        assert {name for name in before if before[name] != after[name]} == expected.get(part, set())


def test_defaults_of_sae_lens_are_read_as_not_given():
    cfg = LanguageModelSAERunnerConfig(sae=TopK(), dtype="bfloat16")
    settings = RunSettings.from_sae_lens(cfg)
    assert (settings.model_name, settings.hook_name, settings.sae.dtype) == (None, None, "bfloat16")
    assert cfg.sae.dtype == "float32"
    with pytest.raises(ValueError, match="Give layers, or a hook_name"):
        TranscoderTrainingRunner(cfg, override_dataset=["text"])
    cfg.sae.dtype = "float16"
    assert RunSettings.from_sae_lens(cfg).sae.dtype == "float16"
