"""Why a model calls a tool, and how to stop a wrong call: the calls that a user would make."""

import textwrap
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from sae_lens import LanguageModelSAERunnerConfig, LanguageModelSAETrainingRunner, LoggingConfig

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli import tables
from sae_lens_transcoders.data import samples
from sae_lens_transcoders.data.pairs import pair_template
from sae_lens_transcoders.data.turns import call_token
from sae_lens_transcoders.decisions.causal import usable
from sae_lens_transcoders.files import save_under_free_name
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.models.precision import use_fast_products
from sae_lens_transcoders.report.sentences import counted

LAYERS_BEFORE_VECTOR, N_SWEPT_PAIRS = 5, 9
INDEXED_SHARE = 1 / 5


def run(args: Namespace) -> None:
    model = slt.load_model(args.model, usable_device(None), model_class_name="AutoModelForCausalLM")
    use_fast_products(model).tokenizer = adapt(model).tokenizer
    token, screen = call_token(pair_template(model.tokenizer, None), args.token), not args.no_screen
    verbs = samples.CLEAN_VERBS, samples.CORRUPT_VERBS
    pairs = slt.build_pairs(model.tokenizer, samples.probe_requests(), *verbs, samples.TOOLS)

    _step(
        "1. One verb decides whether the model calls its tool, write_file",
        "The margin is the call token's logit minus the best other one: above zero, the model "
        "calls. "
        "The gap is the difference in margin between the two requests of a pair. Copying the last "
        "token's state from one request into the other shows by which layer the decision is made.",
    )
    seen = usable(
        slt.Contrast(model, pairs[:N_SWEPT_PAIRS], token, progress=True).observe(),
        screen,
        "training",
    )
    layer = slt.choose_layer(slt.patching_sweep(seen), screen)
    _show_pair(model, seen)
    _say(f"It is made by layer {layer}. The mean difference of the states there is the vector.")

    layers = list(range(max(0, layer - LAYERS_BEFORE_VECTOR), adapt(model).n_layers))
    _step(
        f"2. Training transcoders for layers {layers[0]} to {layers[-1]}",
        "A transcoder imitates one MLP with many features, of which only a few fire on a token. "
        "They learn from requests with twenty verbs, on other tasks than those that we will test.",
    )
    Path(args.out).parent.mkdir(parents=True, exist_ok=True)
    folder = save_under_free_name(Path(args.out), Path.mkdir)
    transcoders = _train(args, model, layers, folder / "transcoders")

    _step(
        "3. Indexing every feature",
        "A feature's card shows where it fires, and which tokens it promotes.",
    )
    corpus, n_tokens = samples.training_conversations()[::-1], int(INDEXED_SHARE * args.tokens)
    index = slt.index_features(
        model, transcoders, corpus, folder / "index", max_tokens=n_tokens, progress=True
    )

    _step(
        "4. Finding the features that make the decision",
        "They are chosen on two thirds of the pairs, and tested on the rest. To swap a feature is "
        "to "
        "give it the activation that it has on the request that calls. A driver fires more on that "
        "request and raises the call. A suppressor fires more on the other, and lowers it.",
    )
    options: dict[str, Any] = {"index": index, "progress": True}
    result = slt.explain(
        model, pairs, token, transcoders, layer=layer, screen=screen, n_examples=1, **options
    )
    result.save(folder)
    tables.print_features(result)
    for feature in result.features[:3]:
        tables.print_card(index[feature.layer, feature.feature])

    _step("5. Explaining one wrong call", f"The user asks: {samples.WRONG_CALL}")
    wrong = samples.conversation(samples.WRONG_CALL)
    answer = slt.why(model, wrong, token, transcoders, **options)
    answer.save(folder / "why")
    tables.print_why(answer)

    _step(
        "6. Fixing it",
        "We add multiples of the vector on new requests that should call, and that should not.",
    )
    text_tokens = min(512, args.tokens // 32)
    check = slt.check_fix(
        model,
        result.vector,
        *samples.labelled_conversations(),
        token,
        text_tokens=text_tokens,
        progress=True,
    )
    check.save(folder / "fix")
    tables.print_fix(check)
    _conclude(model, result, answer, check, token)
    _say(f"The reports are report.html in {folder}, {folder / 'why'} and {folder / 'fix'}.")


def _step(title: str, words: str) -> None:
    print(f"\n{title}", flush=True)
    _say(words)


def _say(words: str) -> None:
    print(textwrap.fill(words, 100, initial_indent="   ", subsequent_indent="   "), flush=True)


def _show_pair(model: Any, seen: Any) -> None:
    pair = seen.pairs[0]
    requests = (
        model.tokenizer.decode(one[pair.shared_start :]) for one in (pair.clean, pair.corrupt)
    )
    margins = (float(side.scores.margin[0]) for side in (seen.clean, seen.corrupt))
    tables.print_table(
        ["Request", "Margin"],
        ([text.partition(".")[0], m] for text, m in zip(requests, margins, strict=True)),
    )


def _train(args: Namespace, model: Any, layers: list[int], folder: Path) -> slt.TranscoderSet:
    cfg = LanguageModelSAERunnerConfig(
        sae=slt.TopKTrainingTranscoderConfig(
            d_sae=1024, k=16, layers=layers, calibration_tokens=2048
        ),
        model_name=args.model,
        training_tokens=args.tokens,
        train_batch_size_tokens=128,
        n_sequences_in_buffer=32,
        device=str(model.device),
        logger=LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=str(folder),
    )
    rows = samples.training_conversations()
    LanguageModelSAETrainingRunner(cfg, override_dataset=rows, override_model=model).run()
    return slt.load_transcoders(folder, str(model.device))


def _conclude(model: Any, result: Any, answer: Any, check: Any, token: int) -> None:
    def share(scope: str, count: str) -> str:
        return "none" if (value := result.gap_closed[scope][count]) is None else f"{value:.0%}"

    _step(
        "Conclusion",
        f"On held-out pairs, five features close {share('any_layer', '5')} of the gap, and twenty "
        f"before layer {result.layer} close {share('before_vector', '20')}.",
    )
    if check.recommended is None:
        _say("No multiple of the vector makes the model right more often.")
        return
    best = next(one for one in check.sweep if one.strength == check.recommended)
    prompt = model.tokenizer.apply_chat_template(
        samples.conversation(samples.WRONG_CALL)["messages"],
        tools=samples.TOOLS,
        add_generation_prompt=True,
        return_tensors="pt",
    ).to(model.device)
    with torch.no_grad(), slt.hooked(model, slt.add_vector(model, result.vector, best.strength)):
        written = model.generate(**prompt, max_new_tokens=24, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
    outcome = (
        "it still calls"
        if written[0] == token
        else "it is gone"
        if answer.margin > 0
        else "there is none"
    )
    _say(
        f"Adding {best.strength:g} times the vector takes the model from "
        f"{counted(check.right_before)} "
        f"requests right to {counted(best.fix.right)}. As for the wrong call, {outcome}. The model "
        f"writes: {model.tokenizer.decode(written)!r}"
    )
