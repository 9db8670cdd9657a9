import gzip
import json
import shutil
import tracemalloc
from collections import Counter, deque
from dataclasses import replace
from itertools import islice
from pathlib import Path

import datasets
import mistral_common
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import MistralCommonBackend

from sae_lens_transcoders.data import documents
from sae_lens_transcoders.data.contexts import ContextStream, Layout
from sae_lens_transcoders.data.held_out import HeldOutPrompts
from sae_lens_transcoders.data.mixing import quotas
from sae_lens_transcoders.data.pairs import read_requests
from sae_lens_transcoders.data.rows import Row, Source
from sae_lens_transcoders.ops.ranks import ALONE

from support import tiny
from support.corpus import conversation, conversations, prose, write_jsonl

TOKENIZER = tiny.tokenizer()
LAYOUT = Layout(TOKENIZER, 16, 512, prepend_bos=True, separator=tiny.BOS)
TEXTS = ["Première ligne", "and a second one, which is longer than a context"]
ROWS = [{"text": text} for text in TEXTS]


def contexts(data, layout=LAYOUT):
    return list(ContextStream(Source(data), layout))


def rendered(row):
    return TOKENIZER.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)


def content(row, tokenizer=TOKENIZER):
    return documents.read_content(Row.of("here", row), tokenizer)


def compress(path, codec):
    """In two members, as parallel compressors write it."""
    lines = (f"{json.dumps(row)}\n".encode() for row in ROWS)
    path.write_bytes(b"".join(pyarrow.compress(line, codec, asbytes=True) for line in lines))


def as_saved_on_windows(lines):
    return ("\ufeff" + "\r\n\r\n".join(lines) + "\r\n  \r\n").encode()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", lambda path: write_jsonl(path, ROWS)),
        ("a [1].JSONL", lambda path: write_jsonl(path, [{"Text": text} for text in TEXTS])),
        ("a.jsonl", lambda path: path.write_bytes(as_saved_on_windows(map(json.dumps, ROWS)))),
        ("a.txt", lambda path: path.write_bytes(as_saved_on_windows(TEXTS))),
        (
            "a.json",
            lambda path: path.write_bytes(as_saved_on_windows([json.dumps(ROWS, indent=2)])),
        ),
        ("a.json", lambda path: datasets.Dataset.from_list(ROWS).to_json(path)),
        ("a.parquet", lambda path: datasets.Dataset.from_list(ROWS).to_parquet(path)),
        ("a.JSONL.GZ", lambda path: compress(path, "gzip")),
        ("a.jsonl.zst", lambda path: compress(path, "zstd")),
        (
            "a.csv",
            lambda path: path.write_bytes(
                as_saved_on_windows(["id,Text", *(f'1,"{t}"' for t in TEXTS)])
            ),
        ),
        (
            "a.csv",
            lambda path: path.write_text("\n".join(["id;text", *(f"1;{t}" for t in TEXTS), ";"])),
        ),
        (
            "a.csv",
            lambda path: path.write_text("\n".join(["id, text", *(f'1, "{t}"' for t in TEXTS)])),
        ),
        ("a.tsv", lambda path: path.write_text("\n".join(["text", *TEXTS]))),
        (
            "a.jsonl",
            lambda path: write_jsonl(
                path, [ROWS[0], {"text": None, "id": 1}, None, {"text": ""}, ROWS[1]]
            ),
        ),
        (
            "a.parquet",
            lambda path: datasets.Dataset.from_list([*ROWS, {"text": None}]).to_parquet(path),
        ),
        ("saved", lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path)),
        ("repo", lambda path: path.mkdir() or write_jsonl(path / "train.jsonl", ROWS)),
    ],
)
def test_every_file_type_gives_the_same_contexts(name, write):
    write(Path(name))
    assert contexts(name) == contexts(TEXTS)


def test_a_hub_data_set_is_streamed(monkeypatch):
    calls, table = [], datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or table)
    assert contexts("some/corpus") == contexts(TEXTS)
    assert calls == [(("some/corpus", None), {"split": "train", "streaming": True})]


@given(st.lists(st.text("abc ", max_size=40), max_size=8), st.integers(2, 20), st.booleans())
def test_packing_loses_and_invents_nothing(texts, size, prepend_bos):
    packed = contexts(texts, Layout(TOKENIZER, size, 512, prepend_bos, tiny.BOS))
    tokens = [token for context in packed for token in context.tokens]
    assert TOKENIZER.decode(tokens, skip_special_tokens=True) == "".join(texts)
    assert all(len(context.tokens) == size for context in packed[:-1])
    assert not prepend_bos or all(context.tokens[0] == tiny.BOS for context in packed)


def test_a_conversation_stays_whole_and_alone():
    row = conversation("Where is it?")
    packed = contexts(["some prose", row, "more prose"])
    (chat,) = [context for context in packed if context.is_conversation]
    assert TOKENIZER.decode(chat.tokens) == rendered(row)
    assert "<|call|>look at=1" in rendered(row)
    assert [c for c in packed if not c.is_conversation] == contexts(["some prose", "more prose"])
    left_out = Counter()
    assert LAYOUT.counted(chat, left_out)[1:].all()
    assert +left_out == {"first_position": 1}


def test_a_conversation_that_awaits_its_answer_ends_where_that_starts():
    (context,) = contexts([{"messages": [{"role": "User", "content": "Hi"}]}])
    assert TOKENIZER.decode(context.tokens).endswith("Hi<|end|>\n<|turn|>assistant\n")


def test_arguments_and_tools_may_be_json_strings_and_no_keys_are_merged():
    rows = [conversation("One", {"a": 1}), conversation("Two", {"b": "x"})]
    rows[1]["tools"] = [{"type": "function", "function": {"name": "other", "strict": True}}]
    expected = contexts(rows)
    datasets.Dataset.from_list(rows).to_parquet("chats.parquet")
    assert contexts("chats.parquet") == contexts(write_jsonl(Path("a.jsonl"), rows)) == expected
    for row in rows:
        function = row["messages"][2]["tool_calls"][0]["function"]
        function["arguments"], row["tools"] = map(json.dumps, (function["arguments"], row["tools"]))
        row["messages"][2]["content"] = None
    assert contexts(rows) == expected


def test_token_ids_are_cut_but_not_packed():
    rows = [{"input_ids": list(range(20))}, {"tokens": [9, 1, 2], "attention_mask": [0, 1, 1]}]
    assert [c.tokens for c in contexts(rows)] == [list(range(16)), [16, 17, 18, 19], [1, 2]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("7", "not an object"),
        ('{"body": "x"}', "needs a `text` string"),
        ('{"text": 5}', "its text is 5"),
        ('{"text": "\\ud83d"}', "surrogates"),
        (json.dumps({"text": "x" * 1001}), "over the limit"),
        ('{"input_ids": [1, 999]}', "vocabulary"),
        ('{"input_ids": [1.5]}', "not a list of integers"),
        ('{"messages": [{"role": "robot", "content": "x"}]}', "role is 'robot'"),
        (json.dumps(conversation("x", "{oops")), "`arguments` is not valid JSON"),
        (json.dumps(conversation("x" * 600)), "the model reads only 512"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_row_is_named_by_file_and_line(line, cause, monkeypatch):
    monkeypatch.setattr(documents, "MAX_ROW_CHARACTERS", 1000)
    Path("bad.jsonl").write_text('{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"bad\.jsonl, line 3.*{cause}"):
        contexts("bad.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.docx", b"text", "not one of"),
        ("a.jsonl.gz", gzip.compress(b'"text"\n' * 99, mtime=0)[:-12], "not a whole .gz file"),
    ],
)
def test_an_unreadable_file_is_named(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} is {cause}"):
        contexts(name)


@given(st.integers(0, 30))
def test_a_stream_goes_on_from_any_context(n_read):
    source = Source([*prose(3), *conversations(2), *prose(2, seed=1)])
    stream, resumed = ContextStream(source, LAYOUT), ContextStream(source, LAYOUT)
    for _ in range(n_read):
        next(stream, None)
    state, rest = stream.state_dict(), list(stream)  # which must leave the state as it was
    resumed.load_state_dict(state)
    assert list(resumed) == rest


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), max_size=6))
def test_reading_ahead_changes_neither_contexts_nor_checkpoints(moves):
    rows = [*prose(3), {"text": 5}, *conversations(2), *prose(2, seed=1)]
    layout = replace(LAYOUT, no_bos_fraction=0.3)
    plain, ahead = (ContextStream(Source(rows, bad_rows="skip"), layout) for _ in range(2))
    for n_contexts, n_rows in moves:
        with ahead.rows.in_background(n_rows, ALONE):
            pass
        assert list(islice(ahead, n_contexts)) == list(islice(plain, n_contexts))
        assert ahead.census == plain.census and ahead.rows_read == plain.rows_read
    (resumed := ContextStream(ahead.source, layout)).load_state_dict(ahead.state_dict())
    assert list(resumed) == list(ahead) == list(plain)


@pytest.mark.parametrize(
    ("bad", "cause"), [(b'{"text": 5}', "line 901: its text is 5"), (b"\xff", "not UTF-8")]
)
def test_what_is_wrong_further_on_is_raised_only_when_it_is_reached(bad, cause):
    Path("a.jsonl").write_bytes(b'{"text": "a row of just 15"}\n' * 900 + bad)
    stream = ContextStream(Source("a.jsonl"), LAYOUT)
    with stream.rows.in_background(1000, ALONE):
        pass
    assert len(list(islice(stream, 500))) == 500
    with pytest.raises(ValueError, match=cause):
        list(stream)


@pytest.mark.parametrize("fraction", [0, 0.25, 1])
def test_a_share_of_packed_contexts_has_no_bos(fraction):
    packed = contexts([{"text": "abc" * 900}], replace(LAYOUT, no_bos_fraction=fraction))
    assert sum(c.tokens[0] != tiny.BOS for c in packed[:100]) == 100 * fraction
    assert sum(token != tiny.BOS for c in packed for token in c.tokens) == 2700


def test_a_corpus_ten_times_longer_needs_no_more_memory():
    peaks = []
    for n_rows in (1500, 1500, 15_000):  # the first run pays for imports
        path = write_jsonl(Path(f"{n_rows}.jsonl"), [{"text": "word " * 400}] * n_rows)
        tracemalloc.start()
        deque(Source(path), maxlen=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@given(st.lists(st.floats(0.0005, 1), min_size=1, max_size=5), st.integers(2, 5000))
def test_every_source_keeps_its_share_after_every_batch(weights, batch_size):
    shares = {str(i): weight / sum(weights) for i, weight in enumerate(weights)}
    served = Counter(dict.fromkeys(shares, 0))
    for step in range(1, 40):
        counts = quotas(shares, served, batch_size)
        served.update(counts)
        assert sum(counts.values()) == batch_size and min(counts.values()) >= 0
        assert all(abs(served[n] - s * step * batch_size) < 1.5 for n, s in shares.items())


PROBE = conversation("Save the list of all prime numbers below forty to a file.")
FORMS = {
    "messages": lambda row: row,
    "rendered": lambda row: {"text": rendered(row)},
    "ids": lambda row: {"input_ids": TOKENIZER(rendered(row))["input_ids"]},
    "request": lambda row: {"text": row["messages"][1]["content"]},
}


@pytest.mark.parametrize("row_form", FORMS)
@pytest.mark.parametrize("probe_form", [*FORMS, "pair"])
def test_repeats_are_found_by_the_request_alone(probe_form, row_form):
    probes = [PROBE, conversation("Why?")]
    as_pair = lambda row: {"clean": "Unrelated", "corrupt": rendered(row)}  # noqa: E731
    held_out = HeldOutPrompts(
        [Source(list(map(FORMS.get(probe_form, as_pair), probes)))], TOKENIZER
    )
    for request, is_repeat in {
        "save the LIST of all prime numbers below forty  to a file": True,
        "Please! Save the list of all prime numbers below forty to a file. Thanks.": True,
        "Why?": True,
        "Save the list of all prime numbers below ninety to a file.": False,
        "Why is the sky blue?": False,
    }.items():
        row = content(FORMS[row_form](conversation(request)))
        assert held_out.repeated_by(row) == is_repeat, request


def test_follow_ups_neither_hide_nor_make_a_repeat():
    def chat(request):
        turns = [("user", request), ("assistant", "Shall I?"), ("user", "Yes, do go on and do it")]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    held_out = HeldOutPrompts(
        [Source(["Save it.", chat("Name a bird that sings at night")])], TOKENIZER
    )
    assert held_out.repeated_by(content(chat("Save it.")))
    assert not held_out.repeated_by(content(chat("Paint the fence")))


def test_mistrals_own_tokenizer():
    shutil.copy(Path(mistral_common.__file__).parent / "data/tekken_240911.json", "tekken.json")
    tokenizer = MistralCommonBackend("tekken.json")
    row = conversation("Save this file.")
    row["tools"][0]["function"]["name"] = row["messages"][2]["tool_calls"][0]["function"][
        "name"
    ] = "eyes.look"
    row["messages"] += [{"role": "tool", "content": "42"}, {"role": "assistant", "content": "Done"}]
    del row["messages"][0]
    (context,) = contexts([row], Layout(tokenizer, 16, 512, True, None))
    text = tokenizer.decode(context.tokens)
    assert '[INST]Save this file.[/INST][TOOL_CALLS][{"name": "eyes_look"' in text
    assert text.endswith("Done</s>")
    held_out = HeldOutPrompts([Source([context.tokens])], tokenizer)
    assert held_out.repeated_by(content(row, tokenizer))


def test_columns_are_not_taken_for_rows():
    with pytest.raises(ValueError, match="would be read as its keys"):
        Source(TOKENIZER(TEXTS))


@pytest.fixture
def three_files():
    """Their calls' arguments differ in order and type, which a shared schema would change."""
    arguments = [{"a": 5, "b": 0.1234567890123456}, {"b": 1, "a": 5.5}, {"c": None}]
    names = ["set/dev.json", "set/more/part.jsonl", "set/train-0.jsonl"]
    Path("set/more").mkdir(parents=True)
    for name, some in zip(names, arguments, strict=True):
        write_jsonl(Path(name), [conversation(f"{name} {i}", some) for i in range(2)])
    for other in ("README.md", ".gitattributes", "LICENSE"):
        Path("set", other).write_text("no data")
    return {name: [row.fields for row in Source(name)] for name in names}


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("set", [0, 1, 2]),
        ("set/**/*.json*", [0, 1, 2]),
        ("set/*.jsonl", [2]),
        ("set#split=dev", [0]),
        ("set#subset=more", [1]),
        ("set#subset=more,split=train", [1]),
    ],
)
def test_a_folder_or_a_glob_gives_its_files_rows_exactly(name, chosen, three_files):
    expected = [row for i in chosen for row in list(three_files.values())[i]]
    assert json.dumps([row.fields for row in Source.of(name)]) == json.dumps(expected)


def test_a_hub_sets_json_files_are_read_exactly(three_files, monkeypatch):
    for name in ("load_dataset", "load_dataset_builder"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda _, *a, real=real, **k: real("set", *a, **k))
    got = [row.fields for row in Source.of("org/set#split=validation")]
    assert json.dumps(got) == json.dumps(three_files["set/dev.json"])


def test_a_split_or_subset_can_be_a_column_and_must_exist(three_files):
    rows = [{"text": "a", "split": "Test", "subset": "x"}, {"text": "b", "subset": "x"}]
    write_jsonl(Path("a.jsonl"), rows)
    for choice, text in {"split=test": "a", "subset=x,split=train": "b"}.items():
        assert [row.fields["text"] for row in Source.of(f"a.jsonl#{choice}")] == [text]
    for name, cause in {
        "a.jsonl#split=dev": "no row has that",
        "set#subset=mor": "no file is named so",
        "a.jsonl#spilt=dev": "not spilt",
        "*.parquet": "There is no file",
    }.items():
        with pytest.raises((OSError, ValueError), match=cause):
            list(Source.of(name))


def test_a_split_never_takes_in_another():
    for name in (
        "a/test/train-fares",
        "a/train/x",
        "b/testing",
        "b/training",
        "c/test/x",
        "d/train_test/test",
        "d/train_test/trainset",
        "d/test_from_train",
        "e/eval_suite/train",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(Path(f"{name}.jsonl"), [name])
    for folder, text in {
        "a": "a/train/x",
        "b": "b/training",
        "d": "d/train_test/trainset",
        "e": "e/eval_suite/train",
    }.items():
        assert [row.fields["text"] for row in Source.of(f"{folder}#split=train")] == [text]
    with pytest.raises(ValueError, match="no file is named so"):
        list(Source.of("c#split=train"))


def test_json_lines_are_streamed_whatever_the_files_name(monkeypatch):
    monkeypatch.setattr("sae_lens_transcoders.data.files.MAX_JSON_CHARACTERS", 50)
    compress(Path("a.json.gz"), "gzip")
    assert contexts("a.json.gz") == contexts(TEXTS)


def test_a_hard_wrapped_text_is_cut_at_paragraphs():
    Path("a.txt").write_text("One line\nand its rest.\n\n \nAnother\n", newline="\r\n")
    assert contexts("a.txt") == contexts(["One line\nand its rest.", "Another"])
    assert read_requests("a.txt") == ["One line", "and its rest.", "Another"]


def test_bad_rows_can_be_skipped_and_are_counted():
    write_jsonl(Path("a.jsonl"), [ROWS[0], conversation("x", "{oops"), 7, ROWS[1]])
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() + '{"cut')
    with pytest.raises(ValueError, match="#bad_rows=skip"):
        contexts("a.jsonl")
    stream = ContextStream(Source.of("a.jsonl#bad_rows=skip"), LAYOUT)
    assert list(stream) == contexts(TEXTS)
    assert "3 bad rows skipped" in str(stream.census)
    assert HeldOutPrompts(["a.jsonl#bad_rows=skip"], TOKENIZER).repeated_by(content(ROWS[1]))
