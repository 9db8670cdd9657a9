"""Test the release card's advice: domain text, calibrated biases and FP32 optimizer state."""

from quality import Bench, parser

import sae_lens_transcoders as slt


def keep_state_in_bf16(trainer):
    """Rounds Adam's moments after each step, as storing them in bf16 would."""

    def round_moments(optimizer, *_):
        for state in optimizer.state.values():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name].copy_(state[name].bfloat16())

    trainer.optimizer.register_step_post_hook(round_moments)


def main():
    args = parser(__doc__, "ibm-granite/granite-4.0-350m", layer=6, d_sae=8192).parse_args()
    bench = Bench(args, held_out=("prose", "tools"))

    def top_k(share=0.01, **more):
        return slt.TopKTrainingTranscoderConfig(
            d_sae=args.d_sae,
            k=32,
            domain_dataset_path=str(args.data / "tools-train.jsonl"),
            domain_fraction=share,
            exclude_prompts_paths=[str(args.data / "tools-heldout.jsonl")],
            **more,
        )

    for share in (0, 0.0005, 0.01):
        bench.run(f"domain share {share:.2%}", top_k(share))
    bench.run("calibrated biases only", top_k(init="biases"))
    bench.run("no calibration", top_k(init="none"))
    bench.run("bf16 optimizer state", top_k(), keep_state_in_bf16)


if __name__ == "__main__":
    main()
