"""Turn the flags that several commands share into transcoders and a model."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from sae_lens import Transcoder

from sae_lens_transcoders.formats.loading import load_transcoders
from sae_lens_transcoders.formats.metadata import is_ours
from sae_lens_transcoders.models.loading import ModelClass, hub_name, load_to_measure, usable_device
from sae_lens_transcoders.models.parts import Model

HUB_TOKENS = 100_000


def transcoders(args: Namespace, sources: Iterable[str]) -> list[Transcoder]:
    device = usable_device(args.device)
    return [one for source in sources for one in load_transcoders(source, device, k=args.k)]


def model_name(args: Namespace, loaded: Sequence[Transcoder]) -> str:
    names = (args.model, *(transcoder.cfg.metadata.model_name for transcoder in loaded))
    if not (name := next(filter(None, names), None)):
        raise ValueError("No transcoder names its model: pass --model.")
    return hub_name(name)


def model(args: Namespace, loaded: Sequence[Transcoder], exact: bool = False) -> Model:
    """The plain model is the faster one, but only the bridge has other people's hooks."""
    kind: ModelClass = "AutoModelForCausalLM" if all(map(is_ours, loaded)) else "TransformerBridge"
    return load_to_measure(model_name(args, loaded), args.device, args.model_dtype, kind, exact)


def max_tokens(args: Namespace, source: str) -> int | None:
    if args.max_tokens is not None:
        return args.max_tokens
    return None if Path(source).is_file() else HUB_TOKENS
