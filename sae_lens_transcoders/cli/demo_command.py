"""Why a model calls a tool, and how to stop a wrong call: the calls that a user would make."""

import textwrap
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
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

LAYERS_BEFORE_VECTOR, N_SWEPT_PAIRS = 7, 9
INDEXED_SHARE = 1 / 4
N_BLAMED, STRENGTHS = 3, (-1, -0.75, -0.5, -0.25)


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

    outcome = _fix(args, model, transcoders, token, _blamed(result, answer), folder / "fix")
    _conclude(result, outcome)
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
            d_sae=1024, k=8, layers=layers, calibration_tokens=2048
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


def _fix(
    args: Namespace,
    model: Any,
    transcoders: slt.TranscoderSet,
    token: int,
    blamed: dict[int, list[int]],
    folder: Path,
) -> str:
    """Gives the outcome in words."""
    _step(
        "6. Fixing it",
        "We turn down the features that push this call most, but for those that also drive the "
        "right calls. A strength of -1 ablates them. It is chosen on new requests, of which some "
        "should lead to a call and some should not, and then confirmed on yet others.",
    )

    def checked(half: int, strengths: Sequence[float]) -> Any:
        options: dict[str, Any] = {"text_tokens": args.tokens // 32, "progress": True}
        labelled = samples.labelled_conversations(half)
        return slt.check_fix(
            model, blamed, *labelled, token, transcoders, strengths=strengths, **options
        )

    if not blamed:
        return "The graph has no feature to turn down."
    (check := checked(0, STRENGTHS)).save(folder)
    tables.print_fix(check)
    if check.recommended is None:
        return f"No strength of {check.fix} can be recommended as a fix."
    again = checked(1, [check.recommended])
    first, text = _written_with_fix(model, transcoders, blamed, 1 + check.recommended)
    return (
        f"By {check.fix} to {1 + check.recommended:.0%}, the model goes from "
        f"{counted(again.right_before)} right to {counted(again.sweep[0].fix.right)}, on requests "
        "that "
        "had no part in that choice. On the wrong call it "
        f"{'still calls' if first == token else 'now answers'}: {text!r}"
    )


def _blamed(result: Any, answer: Any) -> dict[int, list[int]]:
    needed, blamed = {(one.layer, one.feature) for one in result.features}, defaultdict(list)
    ranked = sorted(answer.features, key=lambda one: -one.push)
    own = [one for one in ranked if one.push > 0 and (one.layer, one.feature) not in needed]
    for one in (own or ranked)[:N_BLAMED]:
        blamed[one.layer].append(one.feature)
    return blamed


@torch.no_grad()
def _written_with_fix(
    model: Any, transcoders: slt.TranscoderSet, features: dict[int, list[int]], factor: float
) -> tuple[int, str]:
    """The first token and the text of the answer to the request that went wrong."""
    factors = {n: dict.fromkeys(own, factor) for n, own in features.items()}
    messages = samples.conversation(samples.WRONG_CALL)["messages"]
    prompt = model.tokenizer.apply_chat_template(
        messages, tools=samples.TOOLS, add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    with slt.hooked(model, slt.scale_features(model, transcoders, factors, "prompt_end")):
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]
    written = tokens[prompt["input_ids"].shape[1] :].tolist()
    return written[0], model.tokenizer.decode(written)


def _conclude(result: Any, outcome: str) -> None:
    def share(scope: str, count: str) -> str:
        return "none" if (value := result.gap_closed[scope][count]) is None else f"{value:.0%}"

    _step(
        "Conclusion",
        f"On held-out pairs, five features close {share('any_layer', '5')} of the gap, and twenty "
        f"before layer {result.layer} close {share('before_vector', '20')}.",
    )
    _say(outcome)
