"""Every shape of conversation reaches the model whole and in its own form, or is refused."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sae_lens import LanguageModelSAETrainingRunner
from transformers import AutoTokenizer, MistralCommonBackend

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.documents import read_content, read_document
from sae_lens_transcoders.data.held_out import HeldOutPrompts
from sae_lens_transcoders.data.rows import Row

from support import shapes, tiny
from support.corpus import write_jsonl
from support.shapes import ARGUMENTS, CALL, FUNCTION, MESSAGES, REQUEST, TOOL, WHOLE, turn

TOKENIZER = tiny.tokenizer()
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
TOOLS = "{{ tools | tojson if tools }}"
# As Granite 3.3's does, it tells the model how to call, and prints only each turn's content.
DATED = "{{ strftime_now('%B %d, %Y') }}. Call with <|tool_call|>." + TOOLS + TURNS


def with_template(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def text_of(row, tokenizer=TOKENIZER, **options):
    template = ChatTemplate(tokenizer, **options)
    return tokenizer.decode(read_document(Row.of("here", row), template).tokens)


def conversation_in(row):
    return read_content(Row.of("here", row), TOKENIZER).value


def calls_in(row):
    return [call["function"] for call in conversation_in(row).calls]


@pytest.mark.parametrize("shape", WHOLE)
def test_every_shape_gives_what_the_template_gives_for_the_plain_one(shape, tmp_path):
    for tokenizer in (TOKENIZER, tiny.qwen_tokenizer()):
        expected = tokenizer.apply_chat_template(MESSAGES, tools=[TOOL], tokenize=False)
        assert text_of(WHOLE[shape], tokenizer) == expected
    mistral = MistralCommonBackend(tiny.save_tekken(tmp_path))
    text = text_of(WHOLE[shape], mistral)
    assert text == text_of({"messages": MESSAGES, "tools": [TOOL]}, mistral)
    assert f"[ARGS]{json.dumps(ARGUMENTS, ensure_ascii=False)}</s>[TOOL_RESULTS]" in text
    assert (
        '<|tool_call|>[{"name":"find_book","arguments":{"title":"Émile","copies":1}}]<|end|>'
        in text_of(WHOLE[shape], with_template(DATED))
    )


@pytest.mark.parametrize("shape", WHOLE)
def test_probes_go_through_the_same_readers(shape):
    assert HeldOutPrompts([[WHOLE[shape]]], TOKENIZER).repeated_by(
        read_content(Row.of("here", REQUEST), TOKENIZER)
    )


def test_berkeleys_and_xlams_schemas_become_json_schema():
    loose = {"type": "dict", "properties": {"type": {"type": "float"}, "x": {"type": "any"}}}
    berkeley = {"question": [MESSAGES[:2]], "function": [FUNCTION | {"parameters": loose}]}
    assert conversation_in(berkeley).tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"type": {"type": "number"}, "x": {}},
    }
    flat = {"type": {"type": "str, optional"}, "ids": {"type": "List[int]", "description": "Which"}}
    tools = json.dumps([FUNCTION | {"parameters": flat}])
    xlam = {"query": REQUEST, "answers": json.dumps([CALL, CALL]), "tools": tools}
    assert calls_in(xlam) == [CALL, CALL]
    assert conversation_in(xlam).tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"type": "string"},
            "ids": {"type": "array", "description": "Which (List[int])"},
        },
        "required": ["ids"],
    }


def test_mistral_gets_names_ids_and_schemas_that_it_accepts(tmp_path):
    loose = {"type": "dict", "properties": {"at": {"type": "tuple", "items": {"type": "float"}}}}
    calls = [{"id": "same", "name": "map.Find it", "arguments": {"at": i}} for i in (1, 2)]
    row = {
        "tools": [{"type": "function", "function": {"name": "map.Find it", "parameters": loose}}],
        "messages": [
            turn("user", "Go"),
            turn("assistant", "On it", tool_calls=calls, reasoning_content="Hm"),
            *(turn("tool", text, tool_call_id="same") for text in "ab"),
        ],
    }
    text = text_of(row, MistralCommonBackend(tiny.save_tekken(tmp_path)))
    assert text.count("map_Find_it") == 3 and '"items": {"type": "number"}' in text
    assert '"type": "tuple"' in text_of(row)  # other models read the schema as it was written


def test_results_find_their_calls_in_any_order():
    calls = [{"id": name, "name": name, "arguments": {}} for name in "ab"]
    row = [turn("user", "Go"), turn("assistant", "", tool_calls=calls)]
    row += [turn("tool", f"of {name}", tool_call_id=name) for name in "ba"]
    assert [(m["name"], m["content"]) for m in conversation_in(row).messages[2:]] == [
        ("a", "of a"),
        ("b", "of b"),
    ]


@pytest.mark.parametrize(
    "call",
    [
        {"name": "find_book", "parameters": ARGUMENTS},
        {"name": "find_book", "args": ARGUMENTS, "type": "tool_call"},
        {"name": "find_book", "arguments": {}, "parameters": ARGUMENTS},
        {"name": "find_book", "arguments": json.dumps(json.dumps(ARGUMENTS))},
        {"name": "find_book", "arguments": repr(ARGUMENTS)},
        {"function": {"name": "find_book"}, "arguments": ARGUMENTS},
        json.dumps(CALL),
    ],
)
def test_arguments_never_become_empty(call):
    assert calls_in([turn("assistant", None, tool_calls=[call])]) == [CALL]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a ,=)]['\"\\é"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("k:("), inner, max_size=2),
    max_leaves=4,
)


@given(
    st.lists(
        st.dictionaries(st.sampled_from(["from", "a-b", "c d"]), JSON), min_size=1, max_size=3
    ),
    st.booleans(),
)
def test_calls_that_a_set_wrote_as_text_come_back_exactly(arguments, as_python):
    spell, name = repr if as_python else json.dumps, "Ann's Feed (V2)"
    expected = [{"name": name, "arguments": one} for one in arguments]
    written = (", ".join(f"{k}={spell(v)}" for k, v in one.items()) for one in arguments)
    calls = ", ".join(f"{name}({one})" for one in written)
    assert (
        calls_in(shapes.toolace([{"name": name}, {"name": "Ann's Feed"}], f"[{calls}]")) == expected
    )
    blocks = "\n".join(f"<tool_call>\n{spell(call)}\n</tool_call>" for call in expected)
    assert calls_in(shapes.hermes(blocks)) == expected


def test_the_rough_edges_of_hermes_and_glaive():
    inside = (
        """<tool_call>\\n{"arguments": {"q": ['a', true], "name": "find_book"}}\\n</tool_call>"""
    )
    assert calls_in(shapes.hermes(inside)) == [
        {"name": "find_book", "arguments": {"q": ["a", True]}}
    ]
    quoted = """I'll look.\n<functioncall> {"name": "f", """
    quoted += """ "arguments": '{"t": "it's, it\\'s\nASSISTANT: x"}'}"""
    asked = conversation_in(shapes.glaive(quoted)).messages[2]
    assert asked["content"] == "I'll look."
    assert asked["tool_calls"][0]["function"]["arguments"] == {"t": "it's, it's\nASSISTANT: x"}


ASKED = [turn("user", REQUEST)]
CALLED = turn("assistant", "", tool_calls=[CALL])
WRITTEN = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
IN_XML = "<function=find_book>\n<parameter=title>\nÉmile\n</parameter>\n<parameter=copies>\n1\n"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": REQUEST, "completion": [CALLED]},
        {"text": None, "prompt": ASKED, "response": CALLED},
        {"messages": ASKED, "completion": [CALLED]},
        {"messages": ASKED, "choices": [{"message": CALLED}]},
        [*ASKED, turn("assistant", "", toolCalls=[CALL])],
        [*ASKED, turn("assistant", WRITTEN, tool_calls=[CALL], function_call=CALL)],
        [*ASKED, turn("assistant", f"{WRITTEN} Wait."), turn("tool", "3")],
        [*ASKED, turn("assistant", "", additional_kwargs={"tool_calls": [CALL]})],
        [*ASKED, turn("assistant", f"<think>A <tool_call>{{ it is</think>{WRITTEN}")],
        [
            *ASKED,
            turn("assistant", f"<tool_call>\n{IN_XML}</parameter>\n</function>\n</tool_call>"),
        ],
        [*ASKED, turn("assistant", f"<functioncall> {json.dumps(CALL)} <|endoftext|>")],
        [turn("system", "", tools=[TOOL]), *ASKED, turn("assistant", f"{WRITTEN} Wait.")],
    ],
)
def test_a_call_is_found_wherever_a_log_keeps_it(row):
    before = json.dumps(row)
    assert calls_in(row) == [CALL] and json.dumps(row) == before


def test_a_call_in_xml_keeps_a_text_that_looks_like_a_number():
    written = f"<tool_call>{IN_XML.replace('Émile', '1.10')}</parameter></function></tool_call>"
    (call,) = calls_in({"messages": [*ASKED, turn("assistant", written)], "tools": [TOOL]})
    assert call["arguments"] == {"title": "1.10", "copies": 1}


def test_reading_leaves_a_row_as_it_was():
    row = {"messages": ASKED, "tools": [{"function": {"name": "f", "parameters": "{}"}}]}
    assert conversation_in(row).tools == [{"function": {"name": "f", "parameters": {}}}]
    assert row["tools"][0]["function"]["parameters"] == "{}"


def test_hermes_loses_only_its_instructions_on_how_to_call():
    row = shapes.hermes(WRITTEN) | {"tools": [{"name": "other"}]}
    row["conversations"][0]["value"] += f"\nNever lend on Sundays.\nAs in:\n{WRITTEN}"
    found = conversation_in(row)
    assert found.messages[0]["content"].split("\n\n\n") == [
        shapes.SYSTEM,
        f"Never lend on Sundays.\nAs in:\n{WRITTEN}",
    ]
    assert [tool["function"]["name"] for tool in found.tools] == ["other", "find_book"]


def test_text_that_only_resembles_a_shape_stays_as_it_is():
    turns = [turn("system", "<tools>\n[search]: finds\n</tools>"), *ASKED]
    turns.append(turn("assistant", "Write <tool_call>, the call, and </tool_call>"))
    assert conversation_in(turns).messages == turns
    for other in (
        {"instructions": "Fry"},
        {"functions": ["a"]},
        {"chat": "general"},
        {"tokens": ["Pan"]},
    ):
        assert text_of({"text": "Pancakes"} | other) == "Pancakes"
    assert text_of({"text": None, "prompt": "Pan", "completion": "cakes"}) == "Pancakes"


def test_no_column_that_changes_the_prompt_is_dropped():
    tokenizer = with_template("{{ documents | tojson }} {{ mood }}" + TOOLS + TURNS)
    row = {"text": "Hi", "system": "Be kind", "functions": [FUNCTION], "documents": ["A leaflet"]}
    text = text_of(row | {"chat_template_kwargs": {"mood": "calm"}}, tokenizer)
    assert all(
        part in text for part in ("user\nHi", "system\nBe kind", "find_book", "leaflet", "calm")
    )
    assert f"Be kind\n\n{shapes.SYSTEM}" in text_of({"messages": MESSAGES, "system": "Be kind"})


def test_a_prompt_counts_as_rendered_only_if_it_is():
    rendered = "<|turn|>user\nHi<|end|>"
    found = read_content(Row.of("here", {"text": "Hi", "prompt": rendered}), TOKENIZER)
    assert (found.value, found.is_conversation) == (rendered, True)
    assert text_of({"text": "An essay", "prompt": "Write an essay"}) == "An essay"
    assert text_of({"prompt": "The sky is", "completion": " blue"}) == "The sky is blue"


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        (WHOLE["OpenAI"], TOOLS + TURNS, "leaves out the call of find_book"),
        ({"messages": MESSAGES[:2], "tools": [TOOL]}, TURNS, "leaves out the tool find_book"),
        ({"messages": MESSAGES[:2], "documents": ["Hi"]}, TURNS, "leaves out a document"),
        # Each of these has its words elsewhere in the text.
        (
            [turn("user", "Hi"), turn("tool", "Hi")],
            TURNS.replace("in messages", "in messages[:1]"),
            r"turn 2 \(tool",
        ),
        ([turn("user", "Hi " * 9)], TURNS.replace("m.content", "m.content[:9]"), r"turn 1 \(user"),
        (
            MESSAGES,
            TURNS.replace("<|end|>", "{{ m.tool_calls[0].function.name if m.tool_calls }}"),
            "the arguments of",
        ),
        (
            [turn("assistant", "", tool_calls=[{"name": "f", "params": {"a": 1}}])],
            None,
            "has `params`",
        ),
        (
            [turn("assistant", "", tool_calls=[{"name": "f", "arguments": "[1]"}])],
            None,
            "not an object",
        ),
        ([turn("user", [{"type": "image_url", "image_url": "x"}])], None, "image_url, not text"),
        (shapes.hermes("<tool_call>{'name': f()}</tool_call>"), None, "not valid JSON"),
        (shapes.hermes("<tool_call>{}" + " " * 10**5), None, "not closed"),
        (shapes.toolace([FUNCTION], "[find_book(3)]"), None, "has no name"),
        ({"prompt": "Q", "completion": ["A", "B"]}, None, "not a text or turns"),
        ({"prompt": "<|turn|>user", "completion": [CALLED]}, None, "its answer is not"),
        ({"prompt": "<|im_start|>user"}, None, "rendered for another model"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"chat_template": ""}}, None, "cannot set"),
    ],
)
def test_what_would_not_reach_the_model_is_refused(row, template, cause):
    with pytest.raises(ValueError, match=cause):
        text_of(row, with_template(template or tiny.TEMPLATE))


def test_a_template_that_knows_developers_keeps_them():
    row = [turn("system", "a"), turn("developer", "b"), turn("user", "c")]
    assert "system\na\n\nb" in text_of(row)
    assert "developer\nb" in text_of(row, with_template("{# developer #}" + TURNS))


def test_the_date_is_fixed_and_stored_with_a_run(settings_for, model_folder):
    assert text_of(MESSAGES[:2], with_template(DATED)).startswith("May 05, 2026.")
    with_template(DATED).save_pretrained(tiny.save_model("llama", "dated"))
    chats = write_jsonl(Path("chats.jsonl"), [[turn("user", str(i))] for i in range(50)])

    def train(date, **changes):
        cfg = settings_for(
            {"template_date": date}, model_name="dated", dataset_path=chats, **changes
        )
        return LanguageModelSAETrainingRunner(cfg).run()

    transcoder = train("2031-09-30", n_checkpoints=1, training_tokens=512)
    model = slt.load_model("dated", "cpu")
    n_tokens = slt.evaluate(model, transcoder, [MESSAGES[:2]], losses=False).n_tokens
    text = text_of(MESSAGES[:2], with_template(DATED), date="2031-09-30")
    assert text.startswith("September 30, 2031") and n_tokens == len(TOKENIZER.encode(text)) - 1
    with pytest.raises(ValueError, match="template_date was 2031-09-30"):
        train("2031-10-01", resume_from_checkpoint="checkpoints", output_path=None)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_pairs_in_a_table_and_in_any_shape(name):
    built = slt.build_pairs(TOKENIZER, ['"it", now', "that"], ["Do"], ["See"], [TOOL], "Be kind")
    forms = [lambda text: text, lambda text: json.dumps([{"from": "human", "value": text}])]
    with Path(name).open("w", newline="", encoding="utf-8-sig") as file:
        table = csv.writer(file, delimiter="\t" if "tsv" in name else ",")
        table.writerow(["Clean_Prompt", "corrupt_prompt", "tools", "system", "Held out"])
        for pair, request, form in zip(built, ['"it", now', "that"], forms, strict=True):
            prompts = form(f"Do {request}"), form(f"See {request}")
            table.writerow(
                [*prompts, json.dumps([FUNCTION]), "Be kind", str(pair.held_out).upper()]
            )
    assert slt.read_pairs(name, TOKENIZER) == built


def test_preview_shows_a_file_of_mixed_shapes(model_folder, capsys):
    pair = {"clean": [turn("user", "a")], "corrupt": [turn("user", "b")]}
    path = write_jsonl(Path("a.jsonl"), ["plain \x1b[31m[red]", *WHOLE.values(), pair])
    assert main(["preview", path, "--model", model_folder(), "--json"]) == 0
    _, *rows, clean, _ = json.loads(capsys.readouterr().out)
    expected = AutoTokenizer.from_pretrained(model_folder()).apply_chat_template(
        MESSAGES, tools=[TOOL]
    )
    assert {row["n_tokens"] for row in rows} == {len(expected["input_ids"])}
    assert len(rows) == len(WHOLE) and clean["text"].endswith("a<|end|>\n<|turn|>assistant\n")
    assert main(["preview", path, "--model", model_folder(), "--rows", "2"]) == 0
    shown = capsys.readouterr()
    assert "plain \\x1b[31m[red]" in shown.out and "<|call|>find_book" in shown.out
    assert "2 rows" in shown.err and "1 calls" in shown.err
