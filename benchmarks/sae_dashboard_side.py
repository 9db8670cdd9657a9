"""SAEDashboard's side of `index_speed.py dashboard`, which runs this in that package's environment.

It keeps the model's activations on disk between batches of features, and writes no page.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from sae_dashboard.sae_vis_data import SaeVisConfig
from sae_dashboard.sae_vis_runner import SaeVisRunner
from sae_lens import HookedSAETransformer, Transcoder, TranscoderConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2, HOOK = "openai-community/gpt2", "blocks.6.mlp.hook_in"
inputs = torch.load(sys.argv[1])
d_model, d_sae = inputs["weights"]["W_enc"].shape
transcoder = Transcoder(
    TranscoderConfig(d_in=d_model, d_out=d_model, d_sae=d_sae, apply_b_dec_to_input=False)
)
transcoder.load_state_dict(inputs["weights"])
transcoder.cfg.metadata.hook_name = HOOK
norms = transcoder.W_dec.detach().norm(dim=1)  # which it folds into the activations
model = HookedSAETransformer.from_pretrained_no_processing(
    "gpt2",
    hf_model=AutoModelForCausalLM.from_pretrained(GPT2),
    tokenizer=AutoTokenizer.from_pretrained(GPT2),
    device="cpu",
)
with tempfile.TemporaryDirectory() as cache:
    sizes = {"minibatch_size_features": int(sys.argv[2]), "minibatch_size_tokens": 16}
    cfg = SaeVisConfig(HOOK, range(d_sae), ignore_positions=[0], cache_dir=Path(cache), **sizes)
    start = time.perf_counter()
    data = SaeVisRunner(cfg).run(transcoder, model, inputs["rows"])
    taken = time.perf_counter() - start
largest = torch.tensor(data.feature_stats.max) / norms
print(json.dumps([taken, largest.tolist()]))
