import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.documents import read_document, token_texts
from sae_lens_transcoders.data.rows import Row
from sae_lens_transcoders.data.spans import find_spans

from support import tiny
from support.corpus import conversation


def spans_of(tokens):
    return {span.name: "".join(tokens[span.start : span.end]) for span in find_spans(tokens)}


@pytest.mark.parametrize("kind", ["llama", "qwen", "mistral"])
def test_each_part_of_a_conversation_is_in_its_span(kind, model_folder):
    make = {"llama": tiny.tokenizer, "qwen": tiny.qwen_tokenizer}.get(kind)
    tokenizer = make() if make else AutoTokenizer.from_pretrained(model_folder("mistral3"))
    row = conversation('user says {"name": "fake", "description": "é"}')
    row["tools"].append({"name": "add", "description": "Adds } and {"})
    row["messages"] += [
        {"role": "tool", "content": "a result"},
        {"role": "user", "content": "thanks"},
    ]
    ids = read_document(Row.of("", row), ChatTemplate(tokenizer)).tokens
    spans = spans_of(token_texts(tokenizer, ids))
    wanted = {
        "schema of look": "Look at a thing",
        "schema of add": "Adds } and {",
        "user turn 1": "fake",
    }
    wanted |= {
        "assistant turn 1": "look",
        "tool result 1": "a result",
        "user turn 2": "thanks",
    }
    assert all(text in spans[name] for name, text in wanted.items())
    assert set(spans) == {*wanted, "system", "assistant turn 2"}


def test_granites_tool_result_is_not_the_users():
    text = (
        "<|start_of_role|>user<|end_of_role|>\n<tool_response>\n1\n</tool_response><|end_of_text|>"
    )
    assert list(spans_of(re.findall(r"(?s)<.*?>|.", text))) == ["tool result 1"]


PIECES = [
    "<|turn|>",
    "user",
    "system",
    "\n",
    "[INST]",
    "[/INST]",
    "",
    '{"name":',
    '"a","description":1}',
    "}{",
]


@given(st.lists(st.sampled_from(PIECES), min_size=1))
def test_spans_cover_any_tokens_once(tokens):
    spans = find_spans(tokens)
    assert [at for span in spans for at in range(span.start, span.end)] == list(range(len(tokens)))
    assert all(span.start < span.end for span in spans)
