"""What a row holds: text, a conversation, or token ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from sae_lens_transcoders.data.chat import read_messages, render
from sae_lens_transcoders.data.rows import MAX_ROW_CHARACTERS, Row

_COLUMNS = {
    "tokens": ("tokens", "input_ids"),
    "messages": ("messages", "conversation", "conversations"),
    "text": ("text", "problem"),
}


class Document(NamedTuple):
    kind: Literal["text", "conversation", "tokens"]
    tokens: list[int]


@contextmanager
def naming(row: Row) -> Iterator[None]:
    """Put the row's place in front of any complaint about it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{row.place}: {str(error).rstrip('.')}.") from None


def column(row: Row, content: str) -> Any:
    """The row's "tokens", "messages" or "text", under any of the usual names; None if absent."""
    return next((row.fields[name] for name in _COLUMNS[content] if name in row.fields), None)


def read_document(
    row: Row, tokenizer: Any, text_as_chat: bool = False, **template_options: Any
) -> Document:
    tokens, messages, text = (column(row, content) for content in _COLUMNS)
    if tokens is not None and not (isinstance(tokens, int) and (messages or text)):  # not a count
        return Document("conversation" if messages else "tokens", _ids(row, tokens, len(tokenizer)))
    if messages is None:
        if not isinstance(text, str):
            found = (
                f"its text is {text!r:.40}" if text is not None else f"it has {list(row.fields)}"
            )
            raise ValueError(f"{found}, but needs a `text` string, `messages` or `input_ids`")
        _require_readable(text)
        if not text_as_chat:
            encoded = tokenizer(text, add_special_tokens=False, verbose=False)
            return Document("text", encoded["input_ids"])
        messages = [{"role": "user", "content": text}]
    messages = read_messages(messages)
    _require_readable("".join(message["content"] for message in messages))
    return Document(
        "conversation", render(tokenizer, messages, row.fields.get("tools"), **template_options)
    )


def _require_readable(text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters: split it")
    text.encode()  # raises on half a surrogate pair, which JSON allows and tokenizers do not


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
        # From the piece before, since some tokenizers drop a space at the start.
        before, text = (tokenizer.decode(tokens[start:stop]) for stop in (done, end))
        if text.endswith("\ufffd") and end - done < 4 and end < len(tokens):
            texts.append("")
        else:
            texts.append(text[len(before) :])
            start, done = done, end
    return texts
