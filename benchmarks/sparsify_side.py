"""sparsify at its best: with its fastest settings, and on batches that we give it."""

import itertools
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from timing import choose_sparsify_decoder, seconds

from sae_lens_transcoders.formats.metadata import config_dict
from sae_lens_transcoders.formats.stored import assemble


@contextmanager
def onednn_products():
    """`F.linear` goes to oneDNN in place of MKL, wherever autograd need not follow it."""
    mkl = F.linear

    def product(x, W, b=None):
        if torch.is_grad_enabled() and (x.requires_grad or W.requires_grad):
            return mkl(x, W, b)
        return torch.ops.mkldnn._linear_pointwise(x, W, b, "none", [], "")

    with patch.object(F, "linear", product):
        yield


LIBRARIES = {"torch's own": nullcontext, "oneDNN": onednn_products}


def libraries_for(device):
    return list(LIBRARIES)[: 2 if device == "cpu" else 1]


def stepper(d_model, d_sae, k, device):
    """Gives `step(x, y, library, micro_acc_steps)`, which does what its trainer does."""
    choose_sparsify_decoder(device)
    from sparsify import SparseCoder, SparseCoderConfig

    coder = SparseCoder(d_model, SparseCoderConfig(num_latents=d_sae, k=k, transcode=True), device)
    coder.W_dec.data.normal_(std=0.01)
    optimizer = torch.optim.Adam(coder.parameters(), lr=1e-6, fused=True)

    def step(x, y, library, micro_acc_steps):
        variance = (y - y.mean(0)).square().sum()
        for parts in zip(x.chunk(micro_acc_steps), y.chunk(micro_acc_steps), strict=True):
            with LIBRARIES[library]():
                loss = coder(*parts, total_variance=variance).fvu
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@cache
def fastest_settings(d_model, d_sae, k, n_tokens, device):
    """The `library` and `micro_acc_steps` with which a step of this size is fastest."""
    step, x = stepper(d_model, d_sae, k, device), torch.randn(n_tokens, d_model, device=device)
    times = {
        settings: seconds(partial(step, x, x, *settings), device, 2, warm_ups=1, average=min)
        for settings in itertools.product(libraries_for(device), (1, 4, 8))
    }
    best = min(times, key=times.get)
    print("sparsify is fastest with products from {} and micro_acc_steps={}".format(*best))
    return best


class Sparsify:
    """Started and stepped as by its trainer: given a rate, with Adam and a linear decay."""

    def __init__(self, d_model, d_sae, k, n_steps, adam_rate, device="cpu", seed=0):
        choose_sparsify_decoder(device)
        from schedulefree import ScheduleFreeWrapper
        from sparsify import SparseCoder, SparseCoderConfig
        from sparsify.sign_sgd import SignSGD

        torch.manual_seed(seed)
        cfg = SparseCoderConfig(num_latents=d_sae, k=k, transcode=True)
        self.coder, self.adam_rate = SparseCoder(d_model, cfg, device), adam_rate
        self.done, self.total = 0, n_steps
        if adam_rate:
            self.optimizer = torch.optim.Adam(self.coder.parameters(), fused=True)
        else:
            signum = SignSGD(self.coder.parameters(), lr=5e-3 / (d_sae / 2**14) ** 0.5)
            self.optimizer = ScheduleFreeWrapper(signum, momentum=0.95)
            self.optimizer.train()

    def step(self, x, y):
        coder, x, y = self.coder, x.float(), y.float()
        if not self.done:
            coder.encoder.bias.data, coder.b_dec.data = -coder.encoder(x).mean(0).data, y.mean(0)
        if self.adam_rate:
            share = min((self.done + 1) / 20, 1 - self.done / self.total)
            self.optimizer.param_groups[0]["lr"] = self.adam_rate * share
        coder(x, y).fvu.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.done += 1

    def transcoder(self, metadata):
        if not self.adam_rate:
            self.optimizer.eval()
        coder = self.coder
        weights = {"W_enc": coder.encoder.weight.T, "b_enc": coder.encoder.bias}
        weights |= {"W_dec": coder.W_dec, "b_dec": coder.b_dec}
        sizes, device = (coder.d_in, coder.num_latents), str(coder.W_dec.device)
        config = config_dict(
            "topk_transcoder", *sizes, k=coder.cfg.k, device=device, metadata=metadata
        )
        return assemble(config, weights)
