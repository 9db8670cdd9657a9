"""What each format version wrote must go on opening. Never write the files in `stored/` again."""

from pathlib import Path

import pytest
import sae_lens
import tiny
import torch
from corpus import conversations, prose, write_jsonl

import sae_lens_transcoders as slt

STORED = Path(__file__).parent / "stored"


def the_stored_run(**changes):
    tiny.save_model("llama", "model")
    sae = slt.BatchTopKTrainingTranscoderConfig(
        d_sae=16, k=2, domain_dataset_path=write_jsonl(Path("tools.jsonl"), conversations(2))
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


@pytest.mark.parametrize(("version", "output"), [("1", 1.29507), ("2", 1.29507)])
def test_a_checkpoint_loads_and_resumes(version, output):
    stored = slt.load_transcoder(STORED / version / "checkpoint")
    assert stored(torch.ones(32)).sum().item() == pytest.approx(output, abs=1e-4)
    cfg = the_stored_run(resume_from_checkpoint=STORED / version / "checkpoint", lr=1e-12)
    resumed = sae_lens.LanguageModelSAETrainingRunner(cfg).run()
    for name in ("W_enc", "b_enc", "W_dec", "b_dec"):
        torch.testing.assert_close(getattr(resumed, name), getattr(stored, name))


def test_a_vector_loads():
    vector = slt.Vector.load(STORED / "1/vector.safetensors")
    assert (vector.values.tolist(), vector.layer, vector.model_name) == ([0, 1, 2], 3, "model")


def test_the_note_in_a_converted_file_is_read():
    metadata = slt.load_transcoder(STORED / "1/converted.pt").cfg.metadata
    assert (metadata.model_name, metadata.context_size) == ("org/model", 77)
