"""Truth for graphs: a Hugging Face model whose non-linear parts replay their first run."""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from support import tiny

HELD_OUTPUTS = ("q_proj", "k_proj", "in_proj_z", "in_proj_a", "in_proj_b")
ACTIVATIONS, DOWNS = ("act_fn", "activation", "act"), ("down_proj", "output_linear")


class Held(TorchFunctionMode):
    """`run` gives block inputs, replaced MLPs' x and y, and the logits before any soft cap."""

    def __init__(self, name, tokens, replaced):
        super().__init__()
        self.model, self._name, self._tokens, self._replaced = (
            tiny.model(name),
            name,
            tokens,
            replaced,
        )
        self.blocks = self.model.get_submodule(tiny.MLPS[name].partition(".{")[0])
        self._values = []

    def held(self, value):
        if self._n_calls == len(self._values):
            self._values.append(value)
        self._n_calls += 1
        return self._values[self._n_calls - 1]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.layer_norm:
            x = args[0] - args[0].mean(-1, keepdim=True)
            scale = self.held((x.square().mean(-1, keepdim=True) + kwargs["eps"]).rsqrt())
            return x * scale * kwargs["weight"] + kwargs["bias"]
        if func is F.silu:
            return args[0] * self.held(args[0].sigmoid())
        result = func(*args, **(kwargs or {}))
        is_scale = func is torch.rsqrt or (func is torch.pow and args[1] == -0.5)
        return self.held(result) if is_scale else result

    @torch.no_grad()
    def run(self, at_input=None, at_y=None):
        """Both map a layer to what is added there."""
        self._n_calls, seen, at_input, at_y = 0, {}, at_input or {}, at_y or {}
        with ExitStack() as stack:
            for layer, block in enumerate(self.blocks):

                def enter(_, args, layer=layer):
                    seen["input", layer] = args[0] + at_input.get(layer, 0)
                    return seen["input", layer], *args[1:]

                def replace(_, args, y, layer=layer):
                    seen["x", layer], seen["y", layer] = args[0], self.held(y)
                    return seen["y", layer] + at_y.get(layer, 0)

                stack.enter_context(block.register_forward_pre_hook(enter))
                for path, module in block.named_modules():
                    self._hold(stack, path.rpartition(".")[2], module, seen)
                if layer in self._replaced:
                    mlp = self.model.get_submodule(tiny.MLPS[self._name].format(layer))
                    stack.enter_context(mlp.register_forward_hook(replace))
            keep = self.model.lm_head.register_forward_hook(
                lambda *args: seen.update(logits=args[2])
            )
            with keep, self:
                self.model(self._tokens, use_cache=False)
        return seen

    def _hold(self, stack, name, module, seen):
        def output(_, args, value):
            if name in ACTIVATIONS:
                seen["gate"] = args[0] * self.held(value / args[0])
                return seen["gate"]
            n_held = {"c_attn": 2 * tiny.D_MODEL, "in_proj_qkv": 32}.get(name, value.shape[-1])
            return torch.cat([self.held(value[..., :n_held]), value[..., n_held:]], -1)

        def halves(_, args):
            gate, up = seen["gate"], args[0] / seen["gate"]
            return (gate * self.held(up) + self.held(gate) * up) / 2

        if name in (*HELD_OUTPUTS, *ACTIVATIONS, "c_attn", "in_proj_qkv"):
            stack.enter_context(module.register_forward_hook(output))
        if name in DOWNS:
            stack.enter_context(module.register_forward_pre_hook(halves))
