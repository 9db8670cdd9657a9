"""What the quality benchmarks share: an activation cache, and runs scored on held-out data."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import datasets
import sae_lens

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.hook_names import bridge_hooks
from sae_lens_transcoders.models.kinds import adapt


def parser(description, model, layer, d_sae):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument(
        "data", type=Path, help="a folder of {prose,tools}-{train,heldout}.jsonl: see docs/"
    )
    flags.add_argument("--model", default=model)
    flags.add_argument("--layer", type=int, default=layer)
    flags.add_argument("--d_sae", type=int, default=d_sae)
    flags.add_argument("--tokens", type=int, default=262_144)
    flags.add_argument("--seeds", type=int, default=1)
    flags.add_argument("--autocast", action="store_true", help="bf16 products in training")
    flags.add_argument("--cache", type=Path, help="keep the activations here, or reuse them")
    flags.add_argument("--only", default="", help="just the runs whose names contain this")
    return flags


class Bench:
    def __init__(self, args, held_out):
        self.args, self.held_out = args, held_out
        self.model = slt.load_model(args.model, "cpu", model_class_name="AutoModelForCausalLM")
        self._scratch = tempfile.TemporaryDirectory()
        self.cache = args.cache or Path(self._scratch.name, "cache")
        if not self.cache.exists():
            self._fill_cache()

    def _fill_cache(self):
        args = self.args
        cfg = sae_lens.CacheActivationsRunnerConfig(
            dataset_path="prose-train",
            model_name=args.model,
            model_batch_size=16,
            hook_name=bridge_hooks(args.layer, adapt(self.model).family)[0],
            d_in=self.model.config.hidden_size,
            training_tokens=int(1.04 * args.tokens),  # some are left out
            context_size=128,
            new_cached_activations_path=str(self.cache),
            buffer_size_gb=0.05,
            autocast_lm=args.autocast,
        )
        prose = datasets.Dataset.from_json(str(args.data / "prose-train.jsonl"))
        sae_lens.CacheActivationsRunner(cfg, override_dataset=prose).run()

    def run(self, name, sae, prepare=None, **changes):
        """Prints the mean and the range over seeds. `prepare` may alter the runner's trainer."""
        if self.args.only not in name:
            return
        results = [self._one(sae, prepare, seed, changes) for seed in range(self.args.seeds)]
        figures = {key: [result[key] for result in results] for key in results[0]}
        summary = {
            key: f"{statistics.mean(values):.4g}"
            + (f" ± {(max(values) - min(values)) / 2:.1g}" if len(values) > 1 else "")
            for key, values in figures.items()
        }
        print(json.dumps({"run": name, **summary}, ensure_ascii=False), flush=True)

    def _one(self, sae, prepare, seed, changes):
        args = self.args
        settings = {
            "model_name": args.model,
            "hook_name": f"blocks.{args.layer}.mlp",
            "use_cached_activations": True,
            "cached_activations_path": str(self.cache),
            "training_tokens": args.tokens,
            "train_batch_size_tokens": 1024,
            "autocast": args.autocast,
            "seed": seed,
            "logger": sae_lens.LoggingConfig(log_to_wandb=False),
            "output_path": None,
            "checkpoint_path": None,
        }
        cfg = sae_lens.LanguageModelSAERunnerConfig(sae=sae, **settings | changes)
        runner = sae_lens.LanguageModelSAETrainingRunner(cfg, override_model=self.model)
        trainer = runner.trainers[args.layer]
        if prepare:
            prepare(trainer)
        transcoder = runner.run()
        figures = {
            "domain tokens": runner.store.report(args.layer)["tokens_by_source"]["domain"],
            "dead in training": float(trainer.dead_features.float().mean()),
        }
        for kind in self.held_out:
            file = args.data / f"{kind}-heldout.jsonl"
            limit = 16_384 if kind == "prose" else None  # a conversation has few turn starts
            result = slt.evaluate(self.model, transcoder, file, max_tokens=limit, losses=False)
            figures[f"{kind} VE"] = result.variance_explained
            figures[f"{kind} L0"] = result.l0
            figures[f"{kind} silent"] = result.silent_features / result.n_features
            if result.n_turn_starts:
                figures[f"{kind} VE at turn starts"] = result.variance_explained_turn_starts
            figures["twins"] = result.twin_share
        return figures
