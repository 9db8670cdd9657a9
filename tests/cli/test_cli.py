import json
import re
from pathlib import Path

import pytest
import yaml

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli import train_flags
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.plugin import parse_training_flags
from sae_lens_transcoders.training.config import CONFIGS

from support import tiny
from support.truth import assert_same_weights, python, random_weights, save_release


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


def test_list_does_not_import_torch():
    program = "import sys; from sae_lens_transcoders.cli.main import main; main(['list', '--json'])"
    entries = json.loads(python("-c", f"{program}; assert 'torch' not in sys.modules").stdout)
    assert len(entries) == 21
    assert sum(entry["variance_explained_release"] is None for entry in entries) == 3


@pytest.mark.parametrize("flags", [["--help"], [], ["--d_sea", "4"], ["--architecture", "topk"]])
def test_trains_help_and_mistyped_flags_do_not_import_torch(flags):
    program = (
        f"import sys; from sae_lens_transcoders.cli.main import main; main(['train', *{flags}])"
    )
    done = python("-c", f"{program}; assert 'torch' not in sys.modules")
    assert "0.0003)" in done.stdout or re.search("Did you mean|Choose from", done.stderr)


@pytest.mark.parametrize("config", CONFIGS)
def test_the_flags_read_from_source_are_those_of_sae_lens_parser(config, capsys):
    chosen = ["--architecture", config.architecture()]
    with pytest.raises(SystemExit):
        parse_training_flags([*chosen, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    theirs = {f"--{name}" for name in re.findall(r"\[--?([\w.]+)", usage)} - {"--h"}
    assert len(theirs) > 90
    train_flags.require_known([*chosen, *theirs - {"--sae"}, "--noautocast", "--training_tok=5"])
    train_flags.require_known(["--sae=transcoder", "--penalty=l1", "--run_name", "a --sae b"])
    ours = {f"--{name}" for name in train_flags.flag_names(config.architecture())}
    own = {"--config", "--dry_run", "--ranks", "--json", "--help", "--architecture"}
    assert ours - theirs - own == {"--logger", "--decoder_init_norm"}
    shown = set(re.findall(r"--\w+", train_flags.help_text()))
    hidden = {"--sae", "--sae.dtype", "--sae.device", "--metadata", "--apply_b_dec_to_input"}
    assert theirs - shown == hidden | {"--normalize_activations", "--reshape_activations"}


def test_inspect(run):
    for layer in (2, 10):
        save_release(f"[red]x/transcoder_layer{layer}.pt", random_weights(), layer, 5, signed=True)
    first, second = json.loads(run("inspect", "[red]x", "--json"))
    assert (first["layer"], second["layer"], first["activation"]) == (2, 10, "signed TopK-5")
    assert "[red]x/transcoder_layer2.pt" in run("inspect", "[red]x")
    slt.load_transcoder("[red]x", layer=2).save_model("saved")
    assert "signed_topk_transcoder" in run("inspect", "saved")


@pytest.mark.parametrize("kind", ["sae_lens", "release", "sparsify", "circuit_tracer"])
def test_commands_that_import_lazily_do_the_same(kind, run, model_folder):
    source = save_release("a.pt", random_weights(), 0, k=8)
    convert = ["convert", str(source), "--model", model_folder(), "--to", kind]
    run(*convert, "eager")
    program = f"""
import sys; from sae_lens_transcoders.cli.main import main
for sys.argv[1:] in [*{convert}, "lazy"], ["inspect", "lazy", "--json"]:
    assert main() == 0
assert "wandb" not in sys.modules
"""
    done = python("-c", program)
    assert done.stdout.replace("lazy", "eager") == run("inspect", "eager", "--json")
    assert done.stderr.splitlines()[-1].startswith("Saved to")
    assert_same_weights(*map(slt.load_transcoder, ("lazy", "eager")))


def test_preview_imports_lazily_and_shows_the_same(run, model_folder, files):
    words = ["preview", files["tools"], "--model", model_folder(), "--json"]
    program = "import sys; from sae_lens_transcoders.cli.main import main; main()"
    done = python("-c", f"{program}; assert 'wandb' not in sys.modules", *words)
    assert done.stdout == run(*words)


def test_a_command_called_from_python_leaves_the_lenses_whole(model_folder):
    path = str(save_release("a.pt", random_weights(), k=8))
    program = f"""
from sae_lens_transcoders.cli.main import main
assert main(["inspect", {path!r}]) == 0
import sae_lens_transcoders as slt
print(type(slt.load_model({model_folder()!r}, "cpu")).__name__)
"""
    assert python("-c", program).stdout.endswith("Bridge\n")


def test_eval_gives_each_source_the_figures_of_evaluate(run, model_folder, files, llama):
    path = save_release("a.pt", random_weights(), k=8)
    data = [files["held_out"], files["tools"]]
    printed = run(
        "eval", path, "--model", model_folder(), "--data", data[0], "--data", data[1], "--json"
    )
    for got, file in zip(json.loads(printed), data, strict=True):
        expected = slt.evaluate(llama, slt.load_transcoder(path), file).to_dict()
        for key in ("data", "tokens_left_out", "dead_features"):
            assert got.pop(key) == expected.pop(key)
        assert got == {k: v and pytest.approx(v, rel=1e-3) for k, v in expected.items()}


def test_eval_shows_turn_starts_only_if_a_source_has_some(run, model_folder, files):
    path = save_release("a.pt", random_weights(), k=8)
    on_text = ["eval", path, "--model", model_folder(), "--no_losses", "--data", files["held_out"]]
    table = run(*on_text)
    assert "L0" in table and "assistant's turn" not in table and "explained there" not in table

    table = run(*on_text, "--data", files["tools"])
    line = next(line for line in table.splitlines() if "assistant's turn" in line)
    in_text, in_conversations = map(int, line.split()[-2:])
    assert in_text == 0 < in_conversations and "explained there" in table


def test_eval_puts_the_cards_figures_beside_a_released_id(run, files, monkeypatch):
    path = save_release("qwen35-9b/transcoder_layer26.pt", random_weights(), 26)
    monkeypatch.setattr("sae_lens_transcoders.formats.hub.hf_hub_download", lambda *_, **__: path)
    monkeypatch.setattr(tiny, "N_LAYERS", 27)
    model = tiny.save_model("qwen3_5", Path("deep"))
    release = "mi4toolcalling-qwen35-9b/blocks.26.mlp"
    table = run("eval", release, "--model", model, "--data", files["held_out"])
    assert "0.6852" in next(line for line in table.splitlines() if "(release)" in line)
    assert "137.5" in table


def test_train_reads_yaml_and_flags_outrank_it(run, model_folder, files):
    settings = {
        "architecture": "batchtopk_transcoder",
        "model_name": model_folder(),
        "sources": [{"path": files["prose"], "weight": 3}, {"path": files["tools"], "weight": 1}],
        "sae": {"d_sae": 64, "k": 4, "skip_connection": True},
        "log_to_wandb": False,
    }
    Path("run.yaml").write_text(
        "\ufeff"
        + yaml.safe_dump(settings)
        + "lr: 1e-4\ntraining_tokens: 4e3\nseqpos_slice: [3, null]\n",
        newline="\r\n",
    )
    run("train", "--config", "run.yaml", "--layers", 0, 2, "--d_sae", 96)
    config = slt.load_transcoder("output/blocks.2.mlp").cfg
    assert (config.architecture(), config.d_sae) == ("jumprelu_skip_transcoder", 96)
    metrics = json.loads(Path("output/blocks.0.mlp/metrics.json").read_text())
    assert metrics["share_by_source"]["tools.jsonl"] == 0.25
    assert metrics["tokens_left_out"]["by_request"] > 0
    assert metrics["last_step"]["current_learning_rate"] == 1e-4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k: [8, 16]", "run.yaml gives a list for k"),
        ("output_path: [a]", "run.yaml gives a list for output_path"),
        ("seed: 1\nSEED: 2", "run.yaml gives seed twice"),
        ("k: 8\nsae: {k: 4}", "run.yaml gives k twice"),
        ("dry_run: true", "Pass --dry_run on the command line"),
        ("model: gpt2", "Did you mean --model_name?"),
        ("architecture: relu", "transcoder (ReLU)"),
    ],
)
def test_a_mistake_in_yaml_is_named(text, message, capsys):
    Path("run.yaml").write_text(text)
    assert main(["train", "--config", "run.yaml"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("features", "message"),
    [("1:7=1,1:7=2", "1:7 is given twice"), ("1:7=x", "not a number"), ("7", "LAYER:N")],
)
def test_fix_refuses_features_that_are_badly_named(features, message, files, capsys):
    assert main(["fix", "--log", files["tools"], "--out", "out", "--features", features]) == 1
    assert message in capsys.readouterr().err


def test_demo(run, model_folder):
    printed = run("demo", "--model", model_folder(), "--tokens", 2560, "--no_screen")
    results, answer, check = (
        json.loads(Path("demo-output", name, "results.json").read_text())
        for name in ("", "why", "fix")
    )
    conclusion = " ".join(printed.partition("Conclusion")[2].split())
    assert f"five features close {results['gap_closed']['any_layer']['5']:.0%}" in conclusion
    assert answer["features"] and answer["words"] and check["n_should_not_call"] > 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "nothing.pt"], "not a file"),
        (["eval", "a.pt", "--data", "b.jsonl"], "pass --model"),
        (["eval", "a.pt", "--model", "m", "--data", "a.jsonl"], "no file a.jsonl"),
        (["train", "--config", "a.pt"], "not valid YAML"),
        (["train", "--architecture", "topk"], "not a transcoder"),
        (["train", "--architecture", "topk_transcodr"], "(ReLU), topk_transcoder"),
        (["train", "--d_sea", "4"], "mean --d_sae?"),
        (["train", "--target_l0=4"], "with --architecture transcoder or jumprelu_transcoder."),
        (["train", "--no_autocast"], "mean --autocast False?"),
        (["inspect", "qwen35-9b"], "mean mi4toolcalling-qwen35-9b?"),
        (["convert", "a.pt", "b.pt", "--to", "sparsify"], "would be a folder"),
        (["train", "--k", "many"], "invalid int value"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, capsys):
    save_release("a.pt", random_weights())
    Path("b.jsonl").write_text('"text"')
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line


def test_a_mistyped_command_gets_one_line_and_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspct"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "maybe you meant 'inspect'?" in line
