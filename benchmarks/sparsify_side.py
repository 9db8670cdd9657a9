"""sparsify at its best: with the faster matrix library, and on batches that we give it."""

from contextlib import contextmanager, nullcontext
from functools import cache, partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from timing import choose_sparsify_decoder, seconds

from sae_lens_transcoders.formats.metadata import config_dict
from sae_lens_transcoders.formats.stored import assemble
from sae_lens_transcoders.ops.dense import linear


@contextmanager
def our_products():
    torchs = F.linear

    def product(*operands):
        with patch.object(F, "linear", torchs):  # on which ours may fall back
            return linear(*operands)

    with patch.object(F, "linear", product):
        yield


@cache
def faster_products(device):
    """A context manager that gives a peer our `linear`, where that beats torch's own."""
    if device != "cpu":
        return nullcontext
    operands = torch.randn(1024, 768), torch.randn(4096, 768)
    ours, torchs = (seconds(partial(product, *operands)) for product in (linear, F.linear))
    print("The peer's products come from", "oneDNN" if ours < 0.95 * torchs else "MKL")
    return our_products if ours < 0.95 * torchs else nullcontext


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
