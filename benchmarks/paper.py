"""Gong et al.'s measurements on the real Granite-3.3-8B, with the vector at their layer."""

import argparse
from pathlib import Path

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.loading import load_to_measure, load_tokenizer
from sae_lens_transcoders.report.sentences import counted

MODEL, TOKEN, LAYER = "ibm-granite/granite-3.3-8b-instruct", "<|tool_call|>", 35


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("verb_free", type=Path, help="requests with no verb, which lead to a call")
    parser.add_argument("--training", type=int, help="use only so many training pairs")
    parser.add_argument("--held_out", type=int)
    parser.add_argument("--device")
    args = parser.parse_args()
    pairs = slt.read_pairs(args.pairs, load_tokenizer(MODEL))
    training, held_out = (
        [pair for pair in pairs if pair.held_out == side] for side in (False, True)
    )
    model = load_to_measure(MODEL, None, args.device, None, "AutoModelForCausalLM", exact=True)
    contrast = slt.Contrast(
        model, training[: args.training] + held_out[: args.held_out], TOKEN, progress=True
    )
    seen = contrast.observe(sweep=False).screened()
    vector = contrast.fit_vector(seen, LAYER)
    parts = slt.formation(seen, vector, contrast.residual_scale)
    ratio = sum(parts.mlp[31:]) / sum(parts.attention[31:])
    print(
        f"{len(seen.pairs)} training pairs. Formation, MLPs over attention in layers 31 to 34: "
        f"{ratio:.2f}",
        flush=True,
    )

    found = slt.dissect(seen, vector)
    print(*found.layers, *found.writers(3), *found.readers(3), *found.patches[:3], sep="\n")
    print(
        "Top writers:",
        [one.layer for one in sorted(found.layers, key=lambda one: -one.direct_write)[:5]],
    )
    late = (one for one in found.heads if one.layer >= 32)
    print(*sorted(late, key=lambda one: -one.attention_shift["tool schemas"])[:3], sep="\n")
    print({name: effect.margin for name, effect in found.mediation.items()}, flush=True)

    options = {"strengths": [-1, -1.5], "text": ["A short text, since only the calls matter here."]}
    for one in slt.check_fix(model, vector, args.verb_free, progress=True, **options).sweep:
        print(
            f"No verb, at {one.strength}: {counted(one.fix.stopped)} stopped, {one.fix.stopped}; "
            f"random {counted(one.control.stopped)}"
        )


if __name__ == "__main__":
    main()
