"""The examples in the README, the manual and the tutorials, run as they are written.

Tiny random models and transcoders stand under the real names. Runs are cut short, and use the CPU.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.data import samples
from sae_lens_transcoders.formats import catalog

from support import tiny
from support.corpus import conversations, prose, write_jsonl
from support.folders import save_folder
from support.runs import torchrun
from support.stand_in_hub import repository
from support.truth import python, random_weights, save_release

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODELS = {
    "Qwen/Qwen3.5-4B": "qwen3_5_text",
    "Qwen/Qwen3.5-9B": "qwen3_5_text",
    "ibm-granite/granite-3.3-8b-instruct": "granite",
    "ibm-granite/granite-4.0-350m": "granite4",
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506": "mistral3",
}
SHORT_RUN = [
    *("--training_tokens", "512", "--train_batch_size_tokens", "256", "--d_sae", "4200"),
    *("--n_sequences_in_buffer", "4", "--calibration_tokens", "256", "--log_to_wandb", "False"),
    *("--device", "cpu", "--autocast", "False"),
]
pytestmark = pytest.mark.filterwarnings("ignore:The transcoder's")


def save_model_that_calls_tools(name, folder):
    """Its unembedding is fitted so that a request to save leads to a call, and no other does."""
    tokenizer, model = tiny.tokenizer(), tiny.model(name)
    tokenizer.add_tokens(["<tool_call>", "<|tool_call|>"], special_tokens=True)
    requests = samples.probe_requests()[:6]
    pairs = slt.build_pairs(tokenizer, requests, ["Save"], ["Critique", "Discuss"], samples.TOOLS)
    prompts = [torch.tensor([prompt]) for pair in pairs for prompt in (pair.clean, pair.corrupt)]
    if name.startswith("granite"):
        with torch.no_grad():
            states = torch.cat([model.model(p, use_cache=False)[0][:, -1] for p in prompts])
            row = states.double().pinverse() @ torch.tensor([30.0, -30.0] * 6).double()
            model.lm_head.weight[-2 if name == "granite" else -3] = row
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return [{"clean": pair.clean, "corrupt": pair.corrupt} for pair in pairs]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with all that the examples name."""
    root = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch, repository("XijieGong/MI4ToolCalling") as remote:
        patch.setattr(tiny, "N_LAYERS", 36)
        for hub_name, name in MODELS.items():
            pairs = save_model_that_calls_tools(name, root / hub_name)
        write_jsonl(root / "pairs.jsonl", pairs)
        for entry in catalog.catalog():
            weights = random_weights(d_sae=4200, seed=entry.layer)
            weights["W_dec"] /= 100
            save_release(remote / entry.path, weights, entry.layer, entry.k)
        shutil.copytree(remote / "qwen35-4b", root / "qwen35-4b")
        (root / "EleutherAI/SmolLM2-135M-10B").mkdir(parents=True)
        for name in ("prose", "held-out", "corpus", "EleutherAI/SmolLM2-135M-10B/train"):
            write_jsonl(root / f"{name}.jsonl", prose(12, seed=len(name)))
        write_jsonl(root / "tools.jsonl", conversations(4))
        weights = random_weights(d_sae=4200)
        trained = slt.load_transcoder(save_release(root / "a.pt", weights, 20, 32))
        slt.convert(
            trained, root / "out", "sae_lens", model=str(root / "ibm-granite/granite-4.0-350m")
        )
        with repository("org/transcoders") as others:
            for layer in (0, 1):
                save_folder(root / f"saved/blocks.{layer}.mlp", layer=layer)
            slt.convert(root / "saved", others, "sparsify")
            yield root


@pytest.fixture
def at_home(home, tmp_path, monkeypatch):
    for entry in home.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.setattr(catalog, "_registered", {})
    yield
    get_pretrained_saes_directory().pop("my-transcoders", None)
    torch.set_grad_enabled(True)


def examples():
    for page in PAGES:
        blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), flags=re.S | re.M)
        files = {m[1]: text for _, text in blocks if (m := re.match(r"# (\S+\.yaml)\n", text))}
        for number, (language, text) in enumerate(blocks):
            if language == "python" or (language == "sh" and not text.startswith(("pip", "make"))):
                yield pytest.param(language, text, files, id=f"{page.stem}-{number}")


def what_the_prose_has_introduced():
    model = slt.load_model("ibm-granite/granite-3.3-8b-instruct", "cpu")
    transcoders = slt.load_transcoders("mi4toolcalling-granite-3.3-8b-instruct")[1:3]
    tokens = torch.randint(256, (1, 8))
    names = {"model": model, "transcoders": transcoders, "tokens": tokens, "token": 7}
    names |= {"tc": transcoders[0], "tc_30": transcoders[0], "tc_31": transcoders[1]}
    return names | {"slt": slt, "clean_tokens": tokens, "corrupt_tokens": tokens.flip(1)}


def run_command(words):
    words = ["cpu" if word == "cuda" else word for word in words]
    is_training = "train" in words or "sae_lens.llm_sae_training_runner" in words
    words += SHORT_RUN if is_training and "--dry_run" not in words else []
    match words:
        case ["sae-lens-transcoders", *arguments]:
            assert main(arguments) == 0
        case ["python", *arguments]:
            python(*arguments)
        case ["torchrun", "--nproc-per-node", _, *arguments]:
            job = torchrun(2, *arguments)
            errors = job.communicate(timeout=300)[1]
            assert job.returncode == 0, errors[-3000:]
        case _:
            pytest.fail(f"{words[0]} is not a command that this test knows")


@pytest.mark.parametrize(("language", "text", "files"), list(examples()))
def test_an_example_in_the_manual(language, text, files, at_home):
    for name, content in files.items():
        Path(name).write_text(content)
    if re.search(r'output_path[ =]"?out\b', text):
        Path("out").unlink()
    if language == "sh":
        for line in text.replace("\\\n", "").splitlines():
            run_command(shlex.split(line, comments=True))
    else:
        code = text.replace('"cuda"', '"cpu"').replace("1_000_000", "4096")
        exec(code, what_the_prose_has_introduced())


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda p: p.stem)
def test_one_setting_switches_a_tutorial_to_a_release(notebook, at_home, monkeypatch):
    """`make tutorials` runs them as they stand, on real models."""
    monkeypatch.setenv("TUTORIAL_SIZE", "0.02")
    cells = json.loads(notebook.read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code, n_settings = re.subn(r"RELEASED = None  # or ", "RELEASED = ", code)
    exec(code, names := {})
    assert n_settings == 1 and names["model"] is not None


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, *ROOT.glob("tutorials/*.ipynb")]:
        for path, heading in re.findall(r"\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), flags=re.M)
                slugs = [re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles]
                assert heading in slugs, (page, path, heading)
