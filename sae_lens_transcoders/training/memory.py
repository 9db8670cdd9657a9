"""How much memory a run will need, from its settings and the model's config alone."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil
import torch
from sae_lens.util import str_to_dtype
from transformers import AutoModelForCausalLM

from sae_lens_transcoders.models.lower_layers import cut_config
from sae_lens_transcoders.ops.job import device_of_rank
from sae_lens_transcoders.ops.ranks import rows_each
from sae_lens_transcoders.ops.select import tokens_per_chunk
from sae_lens_transcoders.training import replay
from sae_lens_transcoders.training.completion import (
    check_settings,
    completed_by_layer,
    linked_layers,
    loading_options,
    model_config,
    model_name_for,
    n_weights_per_feature,
    starts_by_layer,
)
from sae_lens_transcoders.training.config import TopKTrainingTranscoderConfig, require
from sae_lens_transcoders.training.launch import DEVICE_SETTINGS
from sae_lens_transcoders.training.model_pass import tokens_per_pass
from sae_lens_transcoders.training.settings import RunnerConfig, RunSettings

SPREAD = "device_map"
"""Stands for the devices over which a model is spread."""
_LOADED_LATER = 10**8
"""What a run loads beyond this process's imports: the tokenizer, and kernels when used."""
_BYTES_PER_ENTRY = 64
"""An active feature's value, gradient and indices, in both orders of the sparse matrix."""

Need = dict[str, dict[str, int]]
"""Bytes by device, and by what they are for."""


class MemoryEstimate:
    """Each device's peak memory, split into the parts that are allocated at that moment."""

    def __init__(self, runner_cfg: RunnerConfig, n_ranks: int) -> None:
        cfg = RunSettings.from_sae_lens(runner_cfg)
        check_settings(cfg)
        require(n_ranks >= 1, "There must be at least one rank")
        for name in DEVICE_SETTINGS:  # which need not exist where the run is planned
            is_device = re.fullmatch(r"(cpu|cuda|mps|xpu)(:\d+)?", str(getattr(cfg, name)))
            require(is_device, f"{name} must be a device such as cuda:0, not {getattr(cfg, name)}")
        start = cfg.from_pretrained_path
        require(
            start is None or Path(start).expanduser().exists(),
            "A dry run downloads nothing, and only the file knows its width. Leave out "
            "from_pretrained_path, and give the model, the layers and d_sae",
        )
        starts = starts_by_layer(cfg, None)
        self._cfg, self._n_ranks, self._layers = cfg, n_ranks, sorted(starts)
        self._options, first = loading_options(cfg), starts[self._layers[0]]
        name = model_name_for(cfg, None, first)
        config = model_config(name, self._layers, self._options)
        self._text = config.get_text_config()
        configs = completed_by_layer(cfg, self._text.hidden_size, starts, n_ranks)
        self._sae, self._groups = configs[self._layers[0]], linked_layers(configs)
        dtype = self._options["dtype"]
        own_dtype: Any = config.dtype or self._text.dtype or torch.float32
        self._model_itemsize = (own_dtype if dtype == "auto" else str_to_dtype(dtype)).itemsize

    def of_rank(self, rank: int) -> Need:
        """Assumes that all ranks are on one node. Only rank 0's needs differ from the others'."""
        cfg, sae, n_layers = self._cfg, self._sae, len(self._layers)
        device, llm_device, store_device = (
            name if self._n_ranks == 1 else device_of_rank(name, rank)
            for name in (cfg.device, cfg.llm_device, cfg.act_store_device)
        )
        is_whole = rank == 0 and cfg.evaluates
        need: Need = defaultdict(dict)
        model_place = SPREAD if self._options.get("device_map") else llm_device
        need[model_place]["model"] = self._model(is_whole)
        state, whitening = (
            12 * len(self._groups) * self._n_weights(self._n_own_features()),
            4 * n_layers * sae.d_in**2,
        )
        need[device]["weights and Adam"] = state + whitening
        need[store_device]["shuffle buffer"] = self._buffer()
        need[llm_device]["model's pass"] = self._pass()  # which allocators keep between passes
        need["cpu"]["Python"] = psutil.Process().memory_info().rss + _LOADED_LATER
        transient = [(device, "step", self._step())]
        one_whole = self._n_weights(sae.d_sae) * str_to_dtype(sae.dtype).itemsize
        saved = len(self._groups) * one_whole + self._widest_copy() if rank == 0 else 0
        transient += [("cpu", "saving", saved), ("cpu", "calibration", 16 * n_layers * sae.d_in**2)]
        # A checkpoint is copied through main memory, except when a CPU run writes it.
        if cfg.resume_from_checkpoint or (cfg.checkpoint_path and cfg.device != "cpu"):
            transient.append(("cpu", "checkpoint", state))
        if is_whole:
            own_layers = (
                len(self._groups[0]) * 2 * sae.d_sae * sae.d_in * str_to_dtype(sae.dtype).itemsize
            )
            moved = one_whole if self._n_ranks == 1 else own_layers
            transient.append((device, "evaluation", moved + self._evaluation()))
        # These come one after another, so each device needs room only for the largest.
        largest = {
            place: (part, size) for place, part, size in sorted(transient, key=lambda p: p[2])
        }
        for place, (part, size) in largest.items():
            need[place][part] = size
        return dict(need)

    def _model(self, is_whole: bool) -> int:
        config = self._text if is_whole else cut_config(self._text, self._layers[-1] + 1)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        return (model if is_whole else model.base_model).num_parameters() * self._model_itemsize

    def _n_own_features(self) -> int:
        return rows_each(self._sae.d_sae, self._n_ranks)

    def _n_weights(self, n_features: int) -> int:
        """Of one transcoder, in all of its layers."""
        sae, n_layers = self._sae, len(self._groups[0])
        rows = sum(n_weights_per_feature(sae, n_later) for n_later in range(n_layers))
        return n_features * rows + n_layers * sae.d_in * (1 + sae.d_in * bool(sae.skip_connection))

    def _widest_copy(self) -> int:
        """Saving folds the encoder, and scales the later decoders, of one layer at a time."""
        n_later = 0 if self._sae.tied_decoders else len(self._groups[0]) - 1
        return 4 * self._n_own_features() * self._sae.d_in * max(1, n_later)

    def _step(self) -> int:
        """No gradient of a large weight exists, so this is a chunk of z, the batch and the code."""
        sae, n_features, n_linked = self._sae, self._n_own_features(), len(self._groups[0])
        n_tokens = self._cfg.train_batch_size_tokens
        l0 = getattr(sae, "k", None) or getattr(sae, "target_l0", None) or 64
        chunk = min(n_tokens, tokens_per_chunk(n_features, torch.device(self._cfg.device)))
        # Autocast holds the encoder again in bf16, and screening twice at 8 bits.
        is_screened = self._cfg.device == "cpu" and isinstance(sae, TopKTrainingTranscoderConfig)
        encoder = n_features * (8 * chunk + 2 * sae.d_in * (self._cfg.autocast or is_screened))
        # y and the error stay with each layer until its next step.
        batch = 4 * n_tokens * sae.d_in * (6 * n_linked + 2 * len(self._layers))
        n_codes = n_linked * (n_linked + 1) // 2 if sae.tied_decoders else n_linked
        entries = _BYTES_PER_ENTRY * n_codes * math.ceil(n_tokens * l0 / self._n_ranks)
        return encoder + batch + entries

    def _buffer(self) -> int:
        """A refill holds three copies: the new tokens, their concatenation and its shuffle."""
        n_tokens = max(self._cfg.tokens_per_buffer, self._cfg.train_batch_size_tokens)
        each = len(self._layers) * self._sae.d_in * self._model_itemsize
        calibration = min(
            max(self._sae.calibration_tokens, self._sae.d_sae) * each, replay.MAX_BYTES
        )
        return 3 * n_tokens * each + calibration

    def _pass(self) -> int:
        cfg, d = self._cfg, self._sae.d_in
        n_tokens = cfg.context_size * min(
            cfg.store_batch_size_prompts, rows_each(cfg.n_sequences_in_buffer, self._n_ranks)
        )
        n_tokens = tokens_per_pass(n_tokens, torch.device(cfg.llm_device))
        hidden = getattr(self._text, "intermediate_size", 4 * d)
        return n_tokens * (3 * hidden + (6 + len(self._layers)) * d) * self._model_itemsize

    def _evaluation(self) -> int:
        """Three sets of logits for a batch, and a chunk of z."""
        n_tokens = max(1024, self._cfg.context_size)
        return 4 * n_tokens * (3 * self._text.vocab_size + self._sae.d_sae)
