"""The texts of many tokens, with each id decoded only once."""

from collections.abc import Sequence
from typing import Any

from sae_lens_transcoders.data.documents import token_texts


class Vocabulary(dict[int, str]):
    """From a token's id to its text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # Some tokenizers drop a leading space, so each token is decoded after another.
        self._lead = tokenizer("a", add_special_tokens=False)["input_ids"][-1:]
        self._lead_length = len(tokenizer.decode(self._lead))

    def __missing__(self, token: int) -> str:
        self[token] = text = self.tokenizer.decode([*self._lead, token])[self._lead_length :]
        return text

    def in_context(self, tokens: Sequence[int]) -> list[str]:
        """As `token_texts`, which is slower, and is needed only if a token splits a character."""
        texts = [self[token] for token in tokens]
        return token_texts(self.tokenizer, tokens) if "\ufffd" in "".join(texts) else texts
