"""Train each architecture on a real model, and compare ways of dealing with dead features."""

import torch
from quality import Bench, parser

import sae_lens_transcoders as slt

ReLU, TopK = slt.ReLUTrainingTranscoderConfig, slt.TopKTrainingTranscoderConfig


def add_aux_k(trainer):
    """AuxK (arXiv 2406.04093): the d / 2 strongest dead features fit the error, at weight 1/32."""
    module, learn = trainer.module, trainer.learn

    def learn_with_aux_k(encoded, errors, y):
        dead, most = trainer.dead_features.nonzero()[:, 0], y.shape[1] // 2
        if len(dead):
            z = encoded.u @ module.W_enc[dead].T + module.b_enc[dead]
            acts = z * (z >= z.topk(min(most, len(dead))).values[:, -1:])
            left = acts.relu() @ module.W_dec[dead] / module.y_spread + errors[:, 0]
            (left.square().sum(1).mean() / 32).backward()
        learn(encoded, errors, y)

    @torch.no_grad()
    def add_its_gradients(_, args, kwargs):
        for weight, own in args[1].items():
            if weight.grad is not None:
                blocks = [own] if torch.is_tensor(own) else [b for _, b in own.blocks(weight)]
                args[1][weight], weight.grad = torch.cat(blocks) + weight.grad, None

    trainer.learn = learn_with_aux_k
    trainer.optimizer.register_step_pre_hook(add_its_gradients)


def main():
    flags = parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", layer=8, d_sae=4096)
    args = flags.parse_args()
    bench = Bench(args, held_out=("prose",))
    for skip in (False, True):
        shared = {"d_sae": args.d_sae, "skip_connection": skip}
        for name, sae in {
            "TopK": TopK(k=32, **shared),
            "signed TopK": TopK(k=32, signed=True, **shared),
            "BatchTopK": slt.BatchTopKTrainingTranscoderConfig(k=32, **shared),
            "JumpReLU": slt.JumpReLUTrainingTranscoderConfig(target_l0=32, **shared),
            "ReLU, L1": ReLU(**shared),
            "ReLU, L1, target 32": ReLU(target_l0=32, **shared),
            "ReLU, tanh, target 32": ReLU(target_l0=32, penalty="tanh", **shared),
        }.items():
            bench.run(name + (", skip" if skip else ""), sae)

    # Features hardly die by default. Without calibration, and with a short window, many do.
    for name, revive, prepare in [
        ("left", False, None),
        ("AuxK", False, add_aux_k),
        ("revived", True, None),
    ]:
        sae = TopK(d_sae=args.d_sae, k=32, init="none", revive_dead_features=revive)
        bench.run(f"dead features {name}", sae, prepare, dead_feature_window=50)


if __name__ == "__main__":
    main()
