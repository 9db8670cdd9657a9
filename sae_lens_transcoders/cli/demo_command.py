"""Why a model calls a tool: the whole story, through the calls that a user would make."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from sae_lens import (
    SAE,
    LanguageModelSAERunnerConfig,
    LanguageModelSAETrainingRunner,
    LoggingConfig,
)

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.tables import print_evaluations, print_explanation, print_table
from sae_lens_transcoders.data import samples
from sae_lens_transcoders.data.prompts import token_id
from sae_lens_transcoders.decisions.causal import usable
from sae_lens_transcoders.files import save_under_free_name
from sae_lens_transcoders.models.hook_names import site_id
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.models.precision import use_fast_products

_HELD_OUT_TEXTS = 60


def run(args: Namespace) -> None:
    device = usable_device(None)
    model = slt.load_model(args.model, device, model_class_name="AutoModelForCausalLM")
    use_fast_products(model)
    model.tokenizer = adapt(model).tokenizer
    verbs = samples.CLEAN_VERBS, samples.CORRUPT_VERBS
    pairs = slt.build_pairs(model.tokenizer, samples.probe_requests(), *verbs, samples.TOOLS)
    token, screen = token_id(model.tokenizer, args.token), not args.no_screen

    print("\n1. One verb decides whether the model calls its tool")
    _show_pair(model, pairs[0], token)

    print("2. Patching each layer's state from one prompt into its twin finds where")
    seen = slt.Contrast(model, pairs, token, progress=True).observe()
    layer = slt.choose_layer(slt.patching_sweep(usable(seen, screen, "training")), screen)
    print(f"   The decision is made by the input of layer {layer}.")

    layers = list(range(max(0, layer - 2), layer))
    print(f"\n3. Training transcoders for layers {layers}, on docstrings and tool conversations")
    texts = samples.docstrings()
    Path(args.out).parent.mkdir(parents=True, exist_ok=True)
    folder = save_under_free_name(Path(args.out), Path.mkdir)
    _train(args, model, layers, texts[_HELD_OUT_TEXTS:], folder)

    print("\n4. Loading them back through SAELens, and splicing them in on held-out docstrings")
    transcoders = [SAE.load_from_disk(folder / site_id(n), device) for n in layers]
    results = (
        slt.evaluate(model, tc, texts[:_HELD_OUT_TEXTS], max_tokens=1000) for tc in transcoders
    )
    print_evaluations(
        [r.to_dict() | {"data": f"Layer {n}"} for n, r in zip(layers, results, strict=True)]
    )

    print("5. Fitting the vector, ranking features, and steering held-out prompts both ways")
    result = slt.explain(
        model, pairs, token, transcoders, layer=layer, screen=screen, progress=True
    )
    print_explanation(result)
    print(f"The report is {result.save(folder)}")


@torch.no_grad()
def _show_pair(model: Any, pair: Any, token: int) -> None:
    rows = []
    for prompt in (pair.clean, pair.corrupt):
        logits = model(torch.tensor([prompt], device=model.device), logits_to_keep=1).logits[0, -1]
        request = model.tokenizer.decode(prompt[pair.shared_start :]).partition(".")[0]
        rows.append([request, float(logits.softmax(-1)[token])])
    print_table(["Request", f"P({model.tokenizer.decode([token])})"], rows)


def _train(args: Namespace, model: Any, layers: list[int], texts: list[str], folder: Path) -> None:
    conversations = folder / "conversations.json"
    conversations.write_text(json.dumps(samples.training_conversations()))
    sae = slt.TopKTrainingTranscoderConfig(
        d_sae=4096,
        k=32,
        layers=layers,
        calibration_tokens=4096,
        domain_dataset_path=str(conversations),
        domain_fraction=0.5,
    )
    cfg = LanguageModelSAERunnerConfig(
        sae=sae,
        model_name=args.model,
        training_tokens=args.tokens,
        train_batch_size_tokens=512,
        n_sequences_in_buffer=32,
        device=str(model.device),
        logger=LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=str(folder),
    )
    LanguageModelSAETrainingRunner(cfg, override_dataset=texts, override_model=model).run()
