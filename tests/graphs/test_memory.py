"""No analysis makes a tensor of tokens x vocabulary, tokens x tokens or features x width."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sae_lens_transcoders as slt
from sae_lens_transcoders.decisions import explanation
from sae_lens_transcoders.evaluation import predictions
from sae_lens_transcoders.graphs.lazy_logits import LazyLogits
from sae_lens_transcoders.models import prefix

from support import tiny
from support.common import TOKEN, close
from support.truth import release_transcoder

N = 480
TOKENS = torch.randint(256, (1, N), generator=torch.Generator().manual_seed(0))


class Shapes(TorchDispatchMode):
    """Of all new tensors, not counting views."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.seen.add(tuple(result.shape))
        return result

    def most_logits(self):
        return max(torch.Size(shape).numel() // 264 for shape in self.seen if shape[-1:] == (264,))


def test_evaluate_holds_the_logits_of_a_few_tokens(llama, monkeypatch):
    transcoder = release_transcoder()[0]
    whole = slt.evaluate(llama, transcoder, TOKENS, context_size=N)
    monkeypatch.setattr(predictions, "TOKENS_PER_READOUT", 50)
    with Shapes() as shapes:
        chunked = slt.evaluate(llama, transcoder, TOKENS, context_size=N)
    assert shapes.most_logits() == 50
    assert (chunked.loss_spliced, chunked.kl_ablated) == pytest.approx(
        (whole.loss_spliced, whole.kl_ablated)
    )


def test_a_circuit_needs_neither_all_logits_nor_an_encoders_gradient(llama):
    transcoders = [release_transcoder(n, d_sae=777, seed=n)[0] for n in (1, 2)]
    with Shapes() as shapes:
        circuit = slt.trace_circuit(
            llama, transcoders, TOKENS, lambda z: z[0][z.shape[1] - 1][TOKEN] + z[..., -2, 3].sum()
        )
    assert circuit.edges and shapes.most_logits() <= 4
    assert not {(777, 32), (32, 777)} & shapes.seen


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_circuit_is_the_same_if_its_prefix_runs_without_gradients(name, monkeypatch):
    model, transcoders = tiny.model(name), [release_transcoder(n, seed=n)[0] for n in (1, 2)]
    model.tokenizer = tiny.tokenizer()
    monkeypatch.setattr(prefix, "MAX_EXTENSION", 16)
    whole, cut = (
        slt.trace_circuit(
            model,
            transcoders,
            TOKENS[:, :60],
            lambda z: z[0, -1, TOKEN],
            first_position=50,
            last_logits_only=is_cut,
        )
        for is_cut in (False, True)
    )
    assert [(n.position, n.feature) for n in cut.nodes] == [
        (n.position, n.feature) for n in whole.nodes
    ]
    assert [e.weight for e in cut.edges] == pytest.approx([e.weight for e in whole.edges], abs=1e-3)


def test_explain_is_linear_in_prompts_that_differ_at_their_start(llama, monkeypatch):
    ids = TOKENS[0].tolist()
    pairs = [slt.Pair(str(i), [i, *ids], [i + 9, *ids], held_out=i > 0) for i in range(2)]
    options = {"layer": 2, "screen": False, "n_examples": 1, "sweep_verb": True}
    expected = slt.explain(llama, pairs, TOKEN, release_transcoder()[0], **options)
    monkeypatch.setattr(prefix, "MAX_EXTENSION", 32)
    monkeypatch.setattr(explanation, "MAX_CIRCUIT_TOKENS", 32)
    with Shapes() as shapes:
        result = slt.explain(llama, pairs, TOKEN, release_transcoder()[0], **options)
    assert not any(len(shape) > 1 and min(shape[-2:]) > 100 for shape in shapes.seen)
    close(result.vector.values, expected.vector.values)
    for ours, theirs in zip(result.verb_sweep, expected.verb_sweep, strict=True):
        assert ours.effect.logit.value == pytest.approx(theirs.effect.logit.value, abs=0.02)


@pytest.mark.parametrize(
    "metric",
    [
        lambda z: z[0, -1, 3] - z[0, -1, 4],
        lambda z: z[:, 1:3].log_softmax(-1)[..., 2].sum(),
        lambda z: z[0, -1, [1, 2]].sum() + z[:, -1, torch.tensor([1])].sum(),
        lambda z: z[0][-1][3] + z[..., -1, 3].sum() + z[0, [1, 2], [3, 4]].sum(),
        lambda z: (z / 2).mean() + torch.cat([z, z]).amax() + z.shape[1] + len(z),
    ],
)
def test_lazy_logits_act_as_the_whole_tensor(metric):
    hidden, readout = torch.randn(1, 5, 8, requires_grad=True), torch.nn.Linear(8, 6)
    values = [metric(logits) for logits in (LazyLogits.of(hidden, readout), readout(hidden))]
    assert type(values[0]) is torch.Tensor
    close(*([value, *torch.autograd.grad(value, hidden)] for value in values))
