"""Train a small transcoder, load it back through SAELens and splice it in, as a user would."""

from argparse import Namespace
from pathlib import Path

from sae_lens import (
    SAE,
    LanguageModelSAERunnerConfig,
    LanguageModelSAETrainingRunner,
    LoggingConfig,
)

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.tables import print_evaluations, print_table
from sae_lens_transcoders.data.python_docs import docstrings
from sae_lens_transcoders.files import free_name
from sae_lens_transcoders.models.architectures import site_id
from sae_lens_transcoders.models.loading import usable_device

_PROMPT = "Return a new list containing all items from the"
_HELD_OUT_TEXTS = 60


def run(args: Namespace) -> None:
    device, output, texts = usable_device(None), free_name(Path(args.out)), docstrings()
    held_out, training = texts[:_HELD_OUT_TEXTS], texts[_HELD_OUT_TEXTS:]

    print(f"1. Training a transcoder for layer {args.layer} of {args.model} on Python's docstrings")
    cfg = LanguageModelSAERunnerConfig(
        sae=slt.TopKTrainingTranscoderConfig(d_sae=8192, k=32, calibration_tokens=8192),
        model_name=args.model,
        hook_name=site_id(args.layer),
        training_tokens=args.tokens,
        train_batch_size_tokens=1024,
        device=device,
        logger=LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=str(output),
    )
    LanguageModelSAETrainingRunner(cfg, override_dataset=training).run()

    print("\n2. Loading it back with SAE.load_from_disk, and measuring it on held-out docstrings")
    transcoder = SAE.load_from_disk(output, device)
    model = slt.load_model(args.model, device)
    result = slt.evaluate(model, transcoder, held_out, max_tokens=4096, progress=True)
    print_evaluations([result.to_dict() | {"data": "held-out docstrings"}])

    print(f"3. Continuing {_PROMPT!r}")
    rows = []
    for label, hooks in {"the model": [], "spliced": slt.splice(model, transcoder)}.items():
        with slt.hooked(model, hooks):
            text = model.generate(_PROMPT, max_new_tokens=12, do_sample=False, verbose=False)
        rows.append([label, text.removeprefix(_PROMPT)])
    print_table(["", "Continuation"], rows)
