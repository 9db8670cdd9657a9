"""Work out whether a row holds text, a conversation or token ids, and tokenize it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.conversation import Conversation
from sae_lens_transcoders.data.files import MAX_ROW_CHARACTERS
from sae_lens_transcoders.data.mistral import is_mistral
from sae_lens_transcoders.data.rows import Row, Source
from sae_lens_transcoders.data.shapes.columns import (
    TURN_COLUMNS,
    answer_in,
    is_list_of_turns,
    read_conversation,
)

_TOKEN_COLUMNS = ("tokens", "input_ids")
_TEXT_COLUMNS = ("text", "problem", "prompt")
_CONTROL_TOKEN = re.compile(r"\s*(<\|[^|]+\|>|<s>|<bos>|<start_of_turn>|\[INST]|\[SYSTEM_PROMPT])")
"""Matches the start of a prompt that has already been through a chat template."""


class Content(NamedTuple):
    """What a row holds, before tokenization. `shape` names the format that was detected."""

    shape: str
    value: Conversation | str | list[int]
    is_conversation: bool = False
    """Also true for a conversation that is given as rendered text or as token ids."""


class Document(NamedTuple):
    """A row's content and its token ids."""

    content: Content
    tokens: list[int]

    @property
    def kind(self) -> Literal["text", "conversation", "tokens"]:
        if self.content.is_conversation:
            return "conversation"
        return "text" if isinstance(self.content.value, str) else "tokens"


@contextmanager
def naming(row: Row) -> Iterator[None]:
    """Prefix errors raised in the block with the row's location, such as its file and line."""
    try:
        yield
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{row.place}: {str(error).rstrip('.')}.") from None


@contextmanager
def unless_bad(source: Source, on_skip: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Wrap the reading of one row. Under `bad_rows=skip`, a ValueError just calls `on_skip`."""
    try:
        yield
    except ValueError as error:
        if source.bad_rows == "skip":
            on_skip()
            return
        if isinstance(source.data, str | Path):
            error.add_note("To leave such rows out, end the source's name in #bad_rows=skip.")
        raise


def read_document(row: Row, template: ChatTemplate, text_as_chat: bool = False) -> Document:
    content = read_content(row, template.tokenizer, text_as_chat)
    if isinstance(value := content.value, list):
        return Document(content, value)
    if isinstance(value, str):
        _require_readable(value)
        if content.is_conversation:
            _require_own_control_token(value, template)
        return Document(content, template.encode(value))
    _require_readable("".join(message["content"] for message in value.messages))
    return Document(content, template.tokens(value) if value.messages else [])


def read_content(row: Row, tokenizer: Any, text_as_chat: bool = False) -> Content:
    """Detect what a row holds.

    If it has several of these, the first wins: token ids, a conversation, a rendered `prompt`,
    plain text.
    """
    fields = row.readable_fields
    tokens = next((fields[name] for name in _TOKEN_COLUMNS if name in fields), None)
    is_words = (
        "text" in fields
        and isinstance(tokens, list)
        and any(isinstance(t, str) for t in tokens[:1])
    )
    # A `tokens` column may also hold a token count, or a list of words.
    if tokens is not None and not isinstance(tokens, int) and not is_words:
        has_turns = any(fields.get(name) for name in TURN_COLUMNS)
        return Content("token ids", _ids(row, tokens, len(tokenizer)), has_turns)
    if is_rendered(prompt := fields.get("prompt")) and not isinstance(answer_in(fields), str):
        raise ValueError("its `prompt` is rendered text, but its answer is not")
    if found := read_conversation(fields):
        return Content(*found, is_conversation=True)
    if is_rendered(prompt):
        return Content("rendered prompt", f"{prompt}{answer_in(fields)}", True)
    if (text := text_in(row)) is None:
        if not fields or any(name in fields for name in TURN_COLUMNS):
            return Content("empty", "")
        raise ValueError(
            f"it has {list(fields)}, but needs a `text` string, `messages` or `input_ids`"
        )
    answer = str(answer_in(fields)) if text is prompt else ""
    has_context = any(map(fields.get, ("system", "system_prompt", "tools"))) or is_list_of_turns(
        fields.get("functions")
    )
    if text.strip() and (text_as_chat or (has_context and not is_rendered(text))):
        turns = {"messages": [{"role": "user", "content": text}]}
        return read_content(Row(row.place, fields | turns), tokenizer)
    return Content("text" if text else "empty", text + answer)


def text_in(row: Row) -> str | None:
    texts = [row.fields[name] for name in _TEXT_COLUMNS if name in row.fields]
    text = next((one for one in texts if one != ""), "" if texts else None)
    if not isinstance(text, str | None):
        raise ValueError(f"its text is {text!r:.40}, not a string")
    return text


def is_rendered(text: Any) -> bool:
    return isinstance(text, str) and bool(_CONTROL_TOKEN.match(text))


def _require_own_control_token(text: str, template: ChatTemplate) -> None:
    mark = _CONTROL_TOKEN.findall(text[:1000])[0]
    if is_mistral(template.tokenizer):
        raise ValueError("Mistral's control tokens cannot be read from text: give messages or ids")
    if len(template.encode(mark)) > 1:
        raise ValueError(f"it was rendered for another model: {mark} is not a token of this one")


def _require_readable(text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters: split it")
    text.encode()  # raises on a lone surrogate, which JSON allows and tokenizers do not


def _ids(row: Row, tokens: Any, vocabulary: int) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise ValueError("its token ids are not a list of integers")
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ValueError(f"its token ids are not all within the vocabulary of {vocabulary}")
    if (mask := row.fields.get("attention_mask")) is None:
        return tokens
    if not hasattr(mask, "__len__") or len(mask) != len(tokens):
        raise ValueError("its attention mask is not as long as its token ids")
    return [token for token, real in zip(tokens, mask, strict=True) if real]


def token_texts(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """Each token's text. A character that spans several tokens belongs to the last of them."""
    texts, start, done = [], 0, 0
    for end in range(1, len(tokens) + 1):
        # Decode from the previous piece on, since some tokenizers drop a leading space.
        before, text = (tokenizer.decode(tokens[start:stop]) for stop in (done, end))
        if text.endswith("\ufffd") and end - done < 4 and end < len(tokens):
            texts.append("")
        else:
            texts.append(text[len(before) :])
            start, done = done, end
    return texts
