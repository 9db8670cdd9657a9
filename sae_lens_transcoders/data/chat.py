"""Tokenize a conversation with a model's chat template, and raise if any part of it is dropped."""

import inspect
import json
import re
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

from sae_lens_transcoders.data import mistral
from sae_lens_transcoders.data.conversation import Conversation, Message
from sae_lens_transcoders.data.omissions import omitted_parts
from sae_lens_transcoders.models.prefix import common_length

DEFAULT_DATE = "2026-05-05"
"""The date that templates get as today's. It is the date in the release's own prompts."""
_GRANITE_CALL = "<|tool_call|>"
_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
"""A template's call for the current date.

transformers does not let us pass our own `strftime_now`, so we replace the call in the template's
source.
"""
_RESERVED_KWARGS = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_RESERVED_KWARGS -= {"documents"}


class ChatTemplate:
    """A tokenizer's chat template, with a fixed date so that rendering is reproducible.

    It also does the formatting that some templates leave to their caller: Granite 3's tool calls,
    developer turns, and what Mistral's tokenizer requires.
    """

    def __init__(self, tokenizer: Any, date: str | None = None, **variables: Any) -> None:
        """`variables` are default template variables. A row's `chat_template_kwargs` win."""
        try:
            self._today = datetime.fromisoformat(str(date or DEFAULT_DATE))
        except ValueError:
            raise ValueError(f"template_date must be as in {DEFAULT_DATE}, not {date}.") from None
        self.tokenizer, self._is_mistral = tokenizer, mistral.is_mistral(tokenizer)
        self._variables = variables
        self._source = "" if self._is_mistral else str(tokenizer.chat_template or "")

    def tokens(self, conversation: Conversation) -> list[int]:
        """The token ids, ending in the generation prompt if the assistant is to speak next."""
        if not (self._source or self._is_mistral):
            raise ValueError("it is a conversation, but the model's tokenizer has no chat template")
        if reserved := _RESERVED_KWARGS & set(conversation.options):
            raise ValueError(f"`chat_template_kwargs` cannot set {min(reserved)}")
        tokens = self._unchecked_tokens(conversation)
        if omitted := omitted_parts(conversation, self._text):
            more = f", and {len(omitted) - 3} more" if omitted[3:] else ""
            raise ValueError(f"the model's chat template leaves out {', '.join(omitted[:3])}{more}")
        return tokens

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def turn_starts(self, tokens: list[int]) -> list[int]:
        """The positions from which the model predicts the first token of an assistant's turn."""
        if self._is_mistral:
            return mistral.turn_starts(self.tokenizer, tokens)
        starts = []
        for at in (at for at, token in enumerate(tokens) if token in self._first_tokens):
            lengths = [
                len(one) for one in self._assistant_headers if tokens[at : at + len(one)] == one
            ]
            starts += [at + max(lengths) - 1] if lengths else []
        return starts

    def user_turn_pattern(self) -> re.Pattern[str] | None:
        """A regex that captures each user turn in rendered text, or None if we cannot make one.

        The delimiters are found by rendering a dummy dialogue.
        """
        try:
            two, three = (self._text(_dialogue(*["@0@", "@1@", "@2@"][:n]), False) for n in (2, 3))
        except ValueError:  # no template, so nothing was rendered by one
            return None
        answer_end = two.partition("@1@")[2].strip()
        between, _, closing = three.partition("@1@")[2].partition("@2@")
        if not (opening := between.strip().removeprefix(answer_end).strip()):
            return None
        ending = re.escape(closing.split()[0]) if closing.strip() else "$"
        return re.compile(f"{re.escape(opening)}(.*?)(?:{ending}|$)", re.DOTALL)

    @cached_property
    def _assistant_headers(self) -> list[list[int]]:
        """The token sequences that can open an assistant turn.

        In a thinking model's template, the generation prompt, the last turn and earlier turns each
        open differently.
        """
        try:
            n_before = len(self.encode(self._text(_dialogue("a"), False)))
            openings = [self._unchecked_tokens(_dialogue("a"))[n_before:]]
            for later in ([], ["b"]):
                both = [self._unchecked_tokens(_dialogue("a", answer, *later)) for answer in "xy"]
                openings.append(both[0][n_before : common_length(both)])
        except ValueError:
            return []
        return [opening for opening in openings if opening]

    @cached_property
    def _first_tokens(self) -> set[int]:
        return {opening[0] for opening in self._assistant_headers}

    def _unchecked_tokens(self, conversation: Conversation) -> list[int]:
        rendered = self._rendered(conversation, True)
        return self.encode(rendered) if isinstance(rendered, str) else rendered

    def _text(self, conversation: Conversation, may_prompt: bool = True) -> str:
        rendered = self._rendered(conversation, may_prompt)
        return rendered if isinstance(rendered, str) else self.tokenizer.decode(rendered)

    def _rendered(self, conversation: Conversation, may_prompt: bool) -> str | list[int]:
        messages = conversation.messages
        if "developer" not in self._source:
            messages = _developer_as_system(messages)
        if _GRANITE_CALL in self._source and "tool_calls" not in self._source:
            messages = list(map(_with_granite_calls, messages))
        try:
            if self._is_mistral:
                return mistral.tokens_of(self.tokenizer, replace(conversation, messages=messages))
            source = self.tokenizer.get_chat_template(tools=conversation.tools or None)
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=_STRFTIME_NOW.sub(
                    lambda call: repr(self._today.strftime(call[2])), source
                ),
                tools=conversation.tools or None,
                add_generation_prompt=may_prompt and messages[-1]["role"] != "assistant",
                tokenize=False,
                **self._variables | conversation.options,
            )
            text.encode()  # raises on a lone surrogate, which JSON allows and tokenizers do not
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refuses it ({error!s:.300})") from None
        return text


def _dialogue(*texts: str) -> Conversation:
    roles = ("user", "assistant")
    return Conversation([{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)])


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """Merge developer turns and adjacent system turns into one system turn.

    Many templates accept only one system turn.
    """
    result = []
    for _, neighbours in groupby(messages, key=lambda m: m["role"] in ("system", "developer")):
        group = list(neighbours)
        if any(message["role"] == "developer" for message in group):
            group = [{"role": "system", "content": "\n\n".join(m["content"] for m in group)}]
        result += group
    return result


def _with_granite_calls(message: Message) -> Message:
    """Append the tool calls to the content, in the form that Granite 3 writes them.

    Its template renders only `content`, and ignores `tool_calls`.
    """
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    written = json.dumps(calls, ensure_ascii=False, separators=(",", ":"), default=str)
    return message | {"content": f"{message['content']}{_GRANITE_CALL}{written}"}
