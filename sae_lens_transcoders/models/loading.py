"""Load a language model text-only and with its weights as they were trained."""

import re
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import psutil
import sae_lens
import torch
from packaging.version import Version
from sae_lens.util import str_to_dtype
from transformer_lens.supported_models import MODEL_ALIASES
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.utils.hub import cached_file, extract_commit_hash

from sae_lens_transcoders.models import precision
from sae_lens_transcoders.models.adapter import device_of

ModelClass = Literal["TransformerBridge", "HookedTransformer", "AutoModelForCausalLM"]
WEIGHT_PROCESSING = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
_WRAP_A_TEXT_MODEL = ("gemma3", "mistral3")
"""Multimodal checkpoints from which `AutoModelForCausalLM` cannot pick the text model."""
_IMAGE_WEIGHT = re.compile(r"\b(vision_tower|multi_modal_projector)\.")


def load_model(
    name: str,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    model_class_name: ModelClass = "TransformerBridge",
    compute_in_float32: bool | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """Load a model for use with transcoders: no vision tower, no folding and no centring.

    Args:
        name: A hub name or a local folder.
        device: By default the GPU, if there is one.
        dtype: A dtype, or "auto" for the checkpoint's own.
        model_class_name: "TransformerBridge" gives an `SAETransformerBridge`, "HookedTransformer"
            (TransformerLens 3) a `HookedSAETransformer`, and "AutoModelForCausalLM" the plain
            Hugging Face model.
        compute_in_float32: Keep 16-bit matrices, but widen each as it is used. By default, for a
            bf16 model on a CPU without bf16 instructions. Not for a HookedTransformer.
        **from_pretrained_kwargs: Passed to Hugging Face's `from_pretrained`, such as `revision`.
    """
    if model_class_name not in ModelClass.__args__:  # type: ignore[attr-defined]
        raise ValueError(f"model_class_name must be a {ModelClass}, not {model_class_name!r}.")
    if model_class_name == "HookedTransformer":
        lens_class = sae_lens.HookedSAETransformer  # refuses TransformerLens 4 before any download
    if model_class_name == "TransformerBridge":
        _require_working_bridge()
    name = hub_name(name)
    dtype = dtype if dtype == "auto" else str_to_dtype(dtype)
    device = None if from_pretrained_kwargs.get("device_map") else usable_device(device)
    options = pinned(name, from_pretrained_kwargs)
    model = _load_text_model(name, dtype=dtype, **options)
    if device is not None:
        model.to(device)
    if compute_in_float32 is None:
        is_slow = model.dtype == torch.bfloat16 and not precision.has_bf16_instructions()
        compute_in_float32 = is_slow and device == "cpu"
    loaded: Any = model
    if model_class_name != "AutoModelForCausalLM":
        tokenizer = _ready_for_lens(load_tokenizer(name, **options))
        if model_class_name == "HookedTransformer":
            return _as_hooked_transformer(lens_class, name, model, tokenizer)
        # Given a text model, TransformerLens looks for no image processor, and so does not try to
        # install torchvision.
        loaded = sae_lens.SAETransformerBridge.boot_transformers(
            name, hf_model=model, tokenizer=tokenizer, device=device, dtype=None
        )
    loaded.eval()
    if loaded is not model and device is None:  # it would take an offloaded embedding's, meta
        loaded.cfg.device = str(device_of(model))
    if compute_in_float32 and model.dtype.itemsize == 2:
        if any(weight.is_meta for weight in model.parameters()):
            raise ValueError("compute_in_float32 cannot widen weights that device_map offloads.")
        precision.compute_in_float32(model)
        if loaded is not model:
            # The bridge rounds activations to the dtype of these few weights.
            for module in (loaded.embed, *(b.attn.o for b in loaded.blocks if hasattr(b, "attn"))):
                module.float()
    return loaded


def _require_working_bridge() -> None:
    """From 4.5 on, TransformerLens itself limits the version of transformers."""
    lens, hugging_face = (Version(version(name)) for name in ("transformer-lens", "transformers"))
    if lens < Version("4.5") and hugging_face >= Version("5.24"):
        raise ImportError(
            f"TransformerLens {lens}'s bridge ignores the cache of transformers {hugging_face}, "
            "and generates wrong text. Upgrade TransformerLens, or install 'transformers<5.24'."
        )


def load_to_measure(
    name: str,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    model_class_name: ModelClass,
    exact: bool,
) -> torch.nn.Module:
    """The model for a command. On a CPU, or if `exact`, it computes in float32 at any size."""
    device = usable_device(device)
    load = partial(load_model, name, device, model_class_name=model_class_name, revision=revision)
    if dtype is not None:
        return load(dtype=dtype)
    if working_dtype(device) != "float32":
        return load(dtype="auto", compute_in_float32=exact)
    with torch.device("meta"):
        size = AutoModel.from_config(load_config(name, revision=revision)).num_parameters()
    dtype = "float32" if 4 * size < psutil.virtual_memory().total / 2 else "auto"
    return precision.use_fast_products(load(dtype=dtype, compute_in_float32=True))


def hub_name(name: str) -> str:
    """SAELens's metadata may have one of TransformerLens's short names, such as gemma-2-2b."""
    if "/" in str(name) or Path(name).exists():
        return name
    return next((full for full, short in MODEL_ALIASES.items() if name in short), name)


def usable_device(device: str | torch.device | None) -> str:
    """The device, checked; by default the GPU, if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"The device {device!r} cannot be used: {error}") from None
    return str(device)


def working_dtype(device: str) -> str:
    """Most CPUs are far slower at 16 bits, and a large model fits on a GPU only that way."""
    return "float32" if torch.device(device).type == "cpu" else "auto"


def hub_options(from_pretrained_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a model's loading options that its config and tokenizer share."""
    shared = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code")
    return {key: value for key, value in from_pretrained_kwargs.items() if key in shared}


def pinned(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The loading options with a commit as their `revision`, so that all files come from one."""
    if Path(name).exists():
        return {key: value for key, value in options.items() if key != "revision"}
    commit = extract_commit_hash(cached_file(name, "config.json", **hub_options(options)), None)
    return options | {"revision": commit or options.get("revision")}


def load_config(name: str, **from_pretrained_kwargs: Any) -> PreTrainedConfig:
    options = hub_options(from_pretrained_kwargs)
    config = AutoConfig.from_pretrained(name, **options)
    if config.model_type in _WRAP_A_TEXT_MODEL:
        # Mistral-Small's file does not say, and `Mistral3Config` would then tie its embeddings.
        stated = PreTrainedConfig.get_config_dict(name, **options)[0].get("tie_word_embeddings")
        config.tie_word_embeddings = (
            config.text_config.tie_word_embeddings if stated is None else stated
        )
    return config


def load_tokenizer(name: str, **from_pretrained_kwargs: Any) -> Any:
    return AutoTokenizer.from_pretrained(name, **hub_options(from_pretrained_kwargs))


def _load_text_model(name: str, **kwargs: Any) -> PreTrainedModel:
    config = kwargs.get("config") or load_config(name, **kwargs)
    if config.model_type in _WRAP_A_TEXT_MODEL:
        # As a keyword, unless there is a config, so that other keywords can still amend it.
        tying = {} if "config" in kwargs else {"tie_word_embeddings": config.tie_word_embeddings}
        whole = _load_weights(AutoModelForImageTextToText, name, tying | kwargs)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(whole.config.text_config)
        model.model, model.lm_head = whole.model.language_model, whole.lm_head
        model.generation_config = whole.generation_config
    else:
        model = _load_weights(AutoModelForCausalLM, name, kwargs)
    model.config.architectures = [type(model).__name__]
    model.name_or_path = model.config.name_or_path = name
    model.hub_options = hub_options(kwargs)
    return model.eval()


def _load_weights(auto_class: Any, name: str, options: dict[str, Any]) -> Any:
    """Hugging Face fills what is missing with noise, and TransformerLens silences its report."""
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = auto_class.from_pretrained(name, **options | reporting)
    absent = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if needed := sorted(key for key in absent if not _IMAGE_WEIGHT.search(key)):
        raise ValueError(
            f"{len(needed)} weights of {name} are missing from its files or have another shape "
            f"there, such as {needed[0]}. They would be random."
        )
    return model


def _ready_for_lens(tokenizer: Any) -> Any:
    """TransformerLens reloads a tokenizer that does not add BOS, ignoring our loading options."""
    if isinstance(tokenizer, PreTrainedTokenizerFast) and tokenizer.bos_token is not None:
        tokenizer.add_bos_token = True  # type: ignore[misc]
    tokenizer.init_kwargs |= {"add_bos_token": True, "name_or_path": tokenizer.name_or_path}
    return tokenizer


def _as_hooked_transformer(
    lens_class: Any, name: str, model: Any, tokenizer: Any
) -> torch.nn.Module:
    """The steps of `from_pretrained_no_processing`, which itself refuses a local folder."""
    from transformer_lens import loading_from_pretrained as loading

    # It takes no token, and needs none for a config that is in the cache by now.
    options = {key: value for key, value in model.hub_options.items() if key != "token"}
    options |= {"local_files_only": True, "device": str(model.device), "dtype": model.dtype}
    cfg = loading.get_pretrained_model_config(name, **options)
    weights = loading.get_pretrained_state_dict(name, cfg, model, dtype=model.dtype)
    lens_model = lens_class(cfg, tokenizer)
    lens_model.load_and_process_state_dict(weights, **dict.fromkeys(WEIGHT_PROCESSING, False))
    lens_model.hub_options = model.hub_options
    return lens_model
