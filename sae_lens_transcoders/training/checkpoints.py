"""Write, find and read checkpoints.

A run's state is a tree of plain values in JSON, with its tensors in a safetensors file. Tensors
that are sharded over ranks have their own folder, which any number of ranks can read. Format
versions 1 (one process) and 2 (several) to 4 differ from version 5 only in lacking some keys.
"""

import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sae_lens import Transcoder
from sae_lens.constants import SAE_CFG_FILENAME
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.files import PARTIAL, require_known_version, staged
from sae_lens_transcoders.formats.sae_lens_folder import with_revision
from sae_lens_transcoders.models.hook_names import site_id
from sae_lens_transcoders.models.identity import ModelIdentity
from sae_lens_transcoders.ops.ranks import Ranks, ShardedTensor
from sae_lens_transcoders.training.config import CONFIGS
from sae_lens_transcoders.training.launch import DEVICE_SETTINGS
from sae_lens_transcoders.training.plan import Plan, as_json
from sae_lens_transcoders.training.resume_rules import Rule, names_with
from sae_lens_transcoders.training.settings import RunSettings
lazy from sae_lens_transcoders.training.shard_files import read_sharded, write_sharded

FORMAT_VERSION = 5
STATE, TENSORS = "training_state.json", "training_state.safetensors"
SHARDS = "shards"


def identity(plan: Plan, resumed: Checkpoint | None = None) -> dict[str, Any]:
    """The settings that a resumed run must share with its checkpoint."""
    settings = _settings_with("must match", plan)
    if resumed is not None and resumed.always_had_bos:
        del settings["no_bos_fraction"]
    return {
        "architecture": plan.cfg.sae.architecture(),
        "layers": plan.layers,
        "shares": plan.shares,
        "fine_tuned_weights": [_checksum(start) for start in plan.starts.values()],
    } | settings


def recipe(plan: Plan) -> dict[str, Any]:
    """The settings that a resume may change, but that tell the runs of a sweep apart."""
    revision = plan.cfg.model_from_pretrained_kwargs.get("revision")
    return _settings_with("recipe", plan) | {"revision": revision}


def run_id(plan: Plan, n_steps: int) -> str:
    """Tells one run, at one step, from others, and reveals none of its settings."""
    described = json.dumps([identity(plan), recipe(plan), n_steps], sort_keys=True)
    return sha256(described.encode()).hexdigest()[:12]


def _settings_with(rule: Rule, plan: Plan) -> dict[str, Any]:
    """Other architectures' settings are None, so that any two runs have the same keys."""
    sae = plan.configs[plan.layers[0]]
    names = [name for kind in (type(sae), *CONFIGS) for name in names_with(rule, kind)]
    run = {name: getattr(plan.cfg, name) for name in names_with(rule, RunSettings)}
    return as_json(run | {name: getattr(sae, name, None) for name in names})


def require_one_run(plan: Plan) -> None:
    """Refuse ranks whose settings differ: they would deadlock, or mix two runs."""
    ours = identity(plan) | recipe(plan) | {"dtype": plan.configs[plan.layers[0]].dtype}
    ours |= {name: str(getattr(plan.cfg, name)).partition(":")[0] for name in DEVICE_SETTINGS}
    ours["model"] = Path(str(plan.model.name)).name, plan.model.revision
    ours["the model's dtype"] = str(plan.loading_options["dtype"])
    for rank, theirs in enumerate(plan.ranks.all_gather_object(ours)):
        if changed := [name for name in ours if ours[name] != theirs[name]]:
            raise ValueError(f"All ranks train one run, but rank {rank} differs in {changed[0]}.")


def _checksum(start: Transcoder | None) -> int | None:
    if start is None:
        return None
    return zlib.crc32(start.b_enc.detach().float().cpu().numpy().tobytes())


@contextmanager
def new_checkpoint(path: Path, ranks: Ranks) -> Iterator[Path]:
    """Yields a temporary folder for all ranks to write in, then renames it to a new `path`."""
    if ranks.from_first(path.exists):
        raise FileExistsError(f"{path} exists.")
    with ExitStack() as staging:
        stage = ranks.from_first(lambda: staging.enter_context(staged(path)).absolute())
        ranks.on_all(lambda: _require_shared(stage))
        yield stage
        # The other ranks wait here. If they exited, rank 0 could be killed before it is done.
        ranks.from_first(staging.close)


def _require_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise OSError("checkpoint_path must be on a file system that all ranks share")


def write_state(folder: Path, state: dict[str, Any], ranks: Ranks) -> None:
    tensors: dict[str, Tensor] = {}
    sharded: dict[str, ShardedTensor] = {}

    def set_aside(value: Tensor | ShardedTensor) -> dict[str, Any]:
        name = str(len(tensors) + len(sharded))
        if isinstance(value, ShardedTensor) and ranks.size > 1:
            sharded[name] = value
            return {"__shards__": name, "n_rows": value.n_rows}
        tensors[name] = (value.local if isinstance(value, ShardedTensor) else value).contiguous()
        return {"__tensor__": name}

    text = json.dumps({"format_version": FORMAT_VERSION, **state}, default=set_aside)
    for name, tensor in sharded.items():
        ranks.on_all(partial(write_sharded, folder / SHARDS, name, tensor, ranks))
    ranks.from_first(lambda: (folder / STATE).write_text(text))
    ranks.from_first(lambda: save_file(tensors, folder / TENSORS))


def read_state(folder: Path, ranks: Ranks) -> dict[str, Any]:
    try:
        tensors = load_file(folder / TENSORS)
    except SafetensorError as error:
        raise ValueError(f"{folder / TENSORS} is damaged: {error}") from None

    def fetch(node: dict[str, Any]) -> Any:
        if name := node.get("__shards__"):
            return read_sharded(folder / SHARDS, name, node["n_rows"], ranks)
        return tensors[node["__tensor__"]] if "__tensor__" in node else node

    return _read_json(folder, fetch)


class Checkpoint(NamedTuple):
    folder: Path
    model: ModelIdentity
    """Its fingerprint is that of the run's last layer."""
    commit: str | None
    """The commit at which to load the model, if the settings still name the same model."""
    wandb_id: str | None
    """None if the new run is a fork, with another learning rate or penalty."""
    always_had_bos: bool
    """A run that began before `no_bos_fraction` existed goes on as it was, whatever that says."""


def find_checkpoint(plan: Plan) -> Checkpoint | None:
    """`resume_from_checkpoint` if that is a checkpoint, or else this run's latest below it."""
    if (path := plan.resume_path) is None:
        return None
    files = [file for file in path.rglob(STATE) if PARTIAL not in str(file)]
    if not files:
        raise ValueError(f"There is no checkpoint of a transcoder run in {path}.")
    ours = identity(plan) | ({} if (path / STATE).exists() else recipe(plan))
    complaints, fitting = [], []
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        state = _read_json(file.parent)
        with naming_damage(file.parent):
            found = _checkpoint(file.parent, state, plan)
            changed = _changes(state, ours, found, plan)
        if changed:
            complaints.append(f"{file.parent} is of another run: {'; '.join(changed)}.")
        elif found.model.name == plan.model.name:
            return found
        else:
            fitting.append(found)
    if fitting:  # the model may have moved, which its fingerprint will tell
        return fitting[0]
    advice = " To change length, learning rate or the data's path, name a checkpoint itself."
    raise ValueError(complaints[0] + ("" if (path / STATE).exists() else advice))


def _checkpoint(folder: Path, state: dict[str, Any], plan: Plan) -> Checkpoint:
    theirs, ours = state["recipe"], recipe(plan)
    model = _model_of(folder, state["identity"]["layers"][-1])
    is_same_revision = ours["revision"] in (None, theirs.get("revision"), model.revision)
    is_fork = any(ours[name] != theirs[name] for name in ("lr", "l1_coefficient"))
    return Checkpoint(
        folder.absolute(),  # other ranks may have another working folder
        model,
        model.revision_for(str(plan.model.name)) if is_same_revision else None,
        None if is_fork else state.get("wandb_id"),
        "no_bos_fraction" not in state["identity"],
    )


def _changes(
    state: dict[str, Any], ours: dict[str, Any], found: Checkpoint, plan: Plan
) -> list[str]:
    theirs = {"cross_layer": False, "tied_decoders": False} | state["identity"] | state["recipe"]
    if ours.get("revision") == found.model.revision is not None:  # we name its branch's commit
        theirs["revision"] = found.model.revision
    # Versions 1 and 2 have no fingerprint, only the last part of the model's name.
    if not plan.cfg.sae.allow_other_model:
        ours = ours | {"model_name": Path(str(plan.model.name)).name}
    changed = [f"{k} was {theirs[k]}, now {v}" for k, v in ours.items() if v != theirs.get(k, v)]
    n_steps = max(trainer["n_steps"] for trainer in state["trainers"].values())
    if n_steps > plan.n_steps:
        changed.append(f"it has done {n_steps} steps, and this run is to have {plan.n_steps}")
    return changed


def _model_of(folder: Path, layer: int) -> ModelIdentity:
    if not (folder / SAE_CFG_FILENAME).exists():
        folder /= site_id(layer)
    metadata = read_config(folder / SAE_CFG_FILENAME)["metadata"]
    return ModelIdentity.from_metadata(with_revision(metadata, folder))


def discard(checkpoint: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
    if checkpoint.exists():
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(f"{PARTIAL}{checkpoint.name}")))


def _read_json(folder: Path, object_hook: Any = None) -> dict[str, Any]:
    with naming_damage(folder):
        state = json.loads((folder / STATE).read_bytes(), object_hook=object_hook)
        version = state["format_version"]
    require_known_version(version, FORMAT_VERSION, folder)
    return state


@contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (json.JSONDecodeError, LookupError, RuntimeError, TypeError, UnicodeError) as error:
        raise ValueError(f"The checkpoint {folder} is damaged: {error!r:.300}") from None
