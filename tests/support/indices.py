"""Transcoders whose features have a known meaning."""

import torch

import sae_lens_transcoders as slt

from support import tiny
from support.truth import mlp_pairs, save_release


@torch.no_grad()
def word_detectors(model, fires_on, promotes):
    """For layer 0 of the tiny Llama, whose attention there is switched off for the purpose.

    Feature i fires on just the letter `fires_on[i]`, and promotes `promotes[i]` most.
    """
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    inputs, outputs = (
        tiny.tokenizer()(text, add_special_tokens=False)["input_ids"]
        for text in (fires_on, promotes)
    )
    x = mlp_pairs(model, torch.arange(261)[None], layer=0)[0][0]
    readout = model.lm_head.weight[:261] * model.model.norm.weight
    W_enc, W_dec = (
        torch.linalg.lstsq(rows, torch.eye(261)[:, ids]).solution.T.contiguous()
        for rows, ids in ((x, inputs), (readout, outputs))
    )
    b_enc = -(W_enc @ x.T).topk(2).values.mean(1)
    weights = {"W_enc": W_enc, "b_enc": b_enc, "W_dec": W_dec, "b_dec": torch.zeros(tiny.D_MODEL)}
    return slt.load_transcoder(save_release("detectors.pt", weights, layer=0))
