"""Turn a conversation into the tokens that one model reads, whole or not at all."""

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
"""What a template takes for today. It is the date in the release's own prompts."""
_GRANITE_CALL = "<|tool_call|>"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
"""How a template asks for the date. transformers lets no function be passed in its place."""
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_NOT_VARIABLES -= {"documents"}


class ChatTemplate:
    """A model's template, with the forms that it leaves to its caller, and a fixed date."""

    def __init__(self, tokenizer: Any, date: str | None = None, **variables: Any) -> None:
        """`variables` are defaults, which a row's `chat_template_kwargs` outrank."""
        try:
            self._today = datetime.fromisoformat(str(date or DEFAULT_DATE))
        except ValueError:
            raise ValueError(f"template_date must be as in {DEFAULT_DATE}, not {date}.") from None
        self.tokenizer, self._is_mistral = tokenizer, mistral.is_mistral(tokenizer)
        self._variables = variables
        self._source = "" if self._is_mistral else str(tokenizer.chat_template or "")

    def tokens(self, conversation: Conversation) -> list[int]:
        """If the model is to speak next, they end where its answer would start."""
        if not (self._source or self._is_mistral):
            raise ValueError("it is a conversation, but the model's tokenizer has no chat template")
        if reserved := _NOT_VARIABLES & set(conversation.options):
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
            lengths = [len(one) for one in self._openings if tokens[at : at + len(one)] == one]
            starts += [at + max(lengths) - 1] if lengths else []
        return starts

    def user_turn_pattern(self) -> re.Pattern[str] | None:
        """Finds the user's turns in rendered text, by the marks that are around them."""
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
    def _openings(self) -> list[list[int]]:
        """Of an assistant's turn. With thinking, a coming, a last and an earlier one all differ."""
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
        return {opening[0] for opening in self._openings}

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
            messages = list(map(_with_granites_calls, messages))
        try:
            if self._is_mistral:
                return mistral.tokens_of(self.tokenizer, replace(conversation, messages=messages))
            source = self.tokenizer.get_chat_template(tools=conversation.tools or None)
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=_CLOCK.sub(lambda call: repr(self._today.strftime(call[2])), source),
                tools=conversation.tools or None,
                add_generation_prompt=may_prompt and messages[-1]["role"] != "assistant",
                tokenize=False,
                **self._variables | conversation.options,
            )
            text.encode()  # half a surrogate pair passes JSON, but no tokenizer
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refuses it ({error!s:.300})") from None
        return text


def _dialogue(*texts: str) -> Conversation:
    roles = ("user", "assistant")
    return Conversation([{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)])


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """It joins any system turn beside it, since many templates take only one."""
    result = []
    for _, neighbours in groupby(messages, key=lambda m: m["role"] in ("system", "developer")):
        group = list(neighbours)
        if any(message["role"] == "developer" for message in group):
            group = [{"role": "system", "content": "\n\n".join(m["content"] for m in group)}]
        result += group
    return result


def _with_granites_calls(message: Message) -> Message:
    """Granite 3's template prints only the content, at whose end the model writes its calls."""
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    written = json.dumps(calls, ensure_ascii=False, separators=(",", ":"), default=str)
    return message | {"content": f"{message['content']}{_GRANITE_CALL}{written}"}
