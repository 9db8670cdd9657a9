"""A decision measured the plain way: one whole pass, with torch hooks, for each figure."""

import re
from contextlib import contextmanager

import torch

from support import tiny
from support.common import LAYER, TOKEN
from support.truth import at_mlp, mlp_pairs


class Plain:
    def __init__(self, name, token=TOKEN):
        self.name, self.model, self.token = name, tiny.model(name), token
        self.blocks = self.model.get_submodule(tiny.MLPS[name].partition(".{")[0])

    @torch.no_grad()
    def run(self, prompt, layer=LAYER, edit=lambda state: state, position=-1):
        """The token's logit and margin, and the state at the layer's input."""
        seen = []

        def hook(_, args):
            hidden = args[0].clone()
            seen.append(args[0][0, position])
            hidden[0, position] = edit(seen[0])
            return hidden, *args[1:]

        with self.blocks[layer].register_forward_pre_hook(hook):
            logits = self.model(torch.tensor([prompt]), use_cache=False).logits[0, -1]
        best_other = torch.cat([logits[: self.token], logits[self.token + 1 :]]).max()
        return torch.stack([logits[self.token], logits[self.token] - best_other]), seen[0]

    @torch.no_grad()
    def greedy(self, prompt, push, end, n_tokens=16):
        """New tokens, each from a whole pass, with the prompt's last state pushed."""

        def hook(_, args):
            hidden = args[0].clone()
            hidden[0, len(prompt) - 1] += push
            return hidden, *args[1:]

        new = []
        with self.blocks[LAYER].register_forward_pre_hook(hook):
            while len(new) < n_tokens and end not in new:
                logits = self.model(torch.tensor([prompt + new]), use_cache=False).logits
                new.append(int(logits[0, -1].argmax()))
        return new

    def mean(self, prompts, **options):
        return torch.stack([self.run(prompt, **options)[0] for prompt in prompts]).mean(0)

    def mlp(self, prompts, layer):
        """x and y at the last token."""
        pairs = [mlp_pairs(self.model, torch.tensor([p]), self.name, layer) for p in prompts]
        return [torch.cat([t[:, -1] for t in part]) for part in zip(*pairs, strict=True)]

    def margin(self, prompt, **options):
        return float(self.run(prompt, **options)[0][1])

    def output_projection(self, layer):
        return self._linear(layer, r"(attn|self_attn|linear_attn)\.(o|out|c)_proj")

    def down_projection(self, layer):
        return self._linear(layer, r"mlp\.down_proj")

    def head_slice(self, layer, head):
        width = len(self.heads([1, 2], layer))
        net = getattr(self.blocks[layer], "linear_attn", None)
        size = width // (
            net.num_v_heads if net else self.model.config.get_text_config().num_attention_heads
        )
        return slice(head * size, (head + 1) * size)

    def heads(self, prompt, layer):
        return self._input(prompt, self.output_projection(layer))

    def neurons(self, prompt, layer):
        return self._input(prompt, self.down_projection(layer))

    @torch.no_grad()
    def pattern(self, prompt, layer):
        """(heads, keys) at the last token, or None for linear attention."""
        own = [block for block in self.blocks if not hasattr(block, "linear_attn")]
        if self.blocks[layer] not in own:
            return None
        self.model.set_attn_implementation("eager")
        output = self.model(torch.tensor([prompt]), use_cache=False, output_attentions=True)
        return output.attentions[own.index(self.blocks[layer])][0, :, -1]

    def gradients(self, prompts, layer):
        """Of the margin, at the MLP's output at the last token."""
        found = []
        for prompt in prompts:
            added = torch.zeros(len(prompt), tiny.D_MODEL, requires_grad=True)
            with at_mlp(self.model, self.name, layer, lambda _, y, added=added: y + added):
                logits = self.model(torch.tensor([prompt]), use_cache=False).logits[0, -1]
            others = torch.cat([logits[: self.token], logits[self.token + 1 :]])
            found.append(torch.autograd.grad(logits[self.token] - others.max(), added)[0][-1])
        return torch.stack(found)

    def lens(self, states):
        scaling = getattr(self.model.config, "logits_scaling", 1)
        return self.model.lm_head(self._final_norm(states))[..., self.token] / scaling

    def direct(self, prompt, write):
        """What a write adds to the token's logit, with the final norm's scale held."""

        def spread(state):
            return (state - state.mean() * (self.name == "gpt2")).square().mean().sqrt()

        final = self._input(prompt, self._final_norm)
        return float(
            (self.lens(100 * write / spread(write)) - self.lens(0 * write))
            * spread(write)
            / spread(final)
        )

    @property
    def _final_norm(self):
        trunk = self.model.get_submodule(tiny.MLPS[self.name].partition(".{")[0].rpartition(".")[0])
        return trunk.ln_f if self.name == "gpt2" else trunk.norm

    def _linear(self, layer, pattern):
        return next(
            m for path, m in self.blocks[layer].named_modules() if re.fullmatch(pattern, path)
        )

    def _input(self, prompt, module):
        seen = []
        with module.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1])):
            self.run(prompt)
        return seen[0]


@contextmanager
def setting(module, where, values):
    """Some entries of a module's input, at the last token."""

    def hook(_, args):
        edited = args[0].clone()
        edited[0, -1, where] = values[where]
        return edited

    with module.register_forward_pre_hook(hook):
        yield


def sides(pairs, held_out):
    chosen = [pair for pair in pairs if pair.held_out == held_out]
    return [pair.clean for pair in chosen], [pair.corrupt for pair in chosen]
