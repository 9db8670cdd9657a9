from argparse import Namespace
from typing import Any

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_explanation
from sae_lens_transcoders.data.pairs import Pair, build_pairs, read_pairs, read_requests
from sae_lens_transcoders.data.prompts import token_id
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.models.loading import load_tokenizer
from sae_lens_transcoders.report.pages import explain, require_unused
from sae_lens_transcoders.transcoders.sets import TranscoderSet


def run(args: Namespace) -> None:
    require_unused(args.out)
    transcoders = options.transcoders(args, args.transcoders)
    name, revision = options.model_source(args, transcoders)
    tokenizer = load_tokenizer(name, revision=revision)
    pairs = _pairs(args, tokenizer, TranscoderSet.of(transcoders).template_date)
    token = token_id(tokenizer, args.token)
    if args.data:
        Source.of(args.data).try_reading()
    index = options.index(args, transcoders)
    result = explain(
        options.model(args, transcoders, exact=True),
        pairs,
        token,
        transcoders,
        layer=args.layer,
        screen=not args.no_screen,
        sweep_verb=args.sweep_verb,
        mechanism=args.mechanism,
        n_examples=args.examples,
        data=args.data,
        max_tokens=args.data and options.max_tokens(args, args.data),
        index=index,
        progress=True,
    )
    options.report(args, result, print_explanation)


def _pairs(args: Namespace, tokenizer: Any, date: str | None) -> list[Pair]:
    if args.pairs:
        if args.clean_verbs or args.corrupt_verbs or any(options.context(args).values()):
            raise ValueError("Verbs, --tools and --system go with --requests, not with --pairs.")
        return read_pairs(args.pairs, tokenizer, date)
    context = options.context(args)
    requests, verbs = read_requests(args.requests), (args.clean_verbs, args.corrupt_verbs)
    return build_pairs(tokenizer, requests, *verbs, context["tools"], context["system"], date)
