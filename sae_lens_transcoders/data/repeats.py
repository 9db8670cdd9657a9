"""Find the longest prefix that a conversation shares with an earlier one.

A shared prefix has the same activations every time. In agent data, most tokens are in one: the
system prompt and the tool list. We find them with a trie of the conversations read so far.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

CAPACITY = 2**22
"""Distinct tokens in a full trie. Two tries are kept, so a prefix outlives about this many."""
_HEADER = 3


class SeenPrefixes:
    """The prefixes seen recently. To bound memory, a full trie replaces the one before it."""

    def __init__(self) -> None:
        self._older, self._newer = _Trie(), _Trie()

    def add(self, tokens: list[int]) -> int:
        """Remember `tokens`, and return the length of their longest prefix that was seen before."""
        if self._newer.size >= CAPACITY:
            self._older, self._newer = self._newer, _Trie()
        array = np.array(tokens, np.int32)
        return max(self._older.match(array)[0], self._newer.add(array))

    def state_dict(self) -> list[Tensor]:
        """Views of the tries' arrays. They need no copy, because `add` only appends."""
        return [torch.from_numpy(trie.log[: trie.size]) for trie in (self._older, self._newer)]

    def load_state_dict(self, state: list[Tensor]) -> None:
        self._older, self._newer = (_Trie(log.numpy().copy()) for log in state)


class _Trie:
    """A compressed trie of token sequences, stored in one append-only array, `log`.

    Each branch is a header (parent branch, offset in the parent, length) followed by its tokens. A
    branch's id is its index in the array, and the root's is -1.
    """

    def __init__(self, log: Any = ()) -> None:
        self.log, self.size = np.asarray(log, np.int32), 0
        self._branches: dict[tuple[int, int, int], int] = {}
        while self.size < len(self.log):
            self._index_next_branch()

    def match(self, tokens: np.ndarray) -> tuple[int, int, int]:
        """The length of the longest match, and the branch and the offset at which it ends."""
        n_matched, branch, offset = 0, -1, 0
        while n_matched < len(tokens):
            if (child := self._branches.get((branch, offset, int(tokens[n_matched])))) is None:
                break
            length = min(int(self.log[child + 2]), len(tokens) - n_matched)
            differs = self.log[child + _HEADER :][:length] != tokens[n_matched:][:length]
            branch, offset = child, int(differs.argmax()) if differs.any() else length
            n_matched += offset
        return n_matched, branch, offset

    def add(self, tokens: np.ndarray) -> int:
        n_matched, branch, offset = self.match(tokens)
        if len(rest := tokens[n_matched:]):
            end = self.size + _HEADER + len(rest)
            if end > len(self.log):
                self.log = np.resize(self.log, max(end, min(2 * end, CAPACITY * 9 // 8)))
            self.log[self.size : end] = np.concatenate([[branch, offset, len(rest)], rest])
            self._index_next_branch()
        return n_matched

    def _index_next_branch(self) -> None:
        parent, offset, length, first_token = self.log[self.size :][: _HEADER + 1].tolist()
        self._branches[parent, offset, first_token] = self.size
        self.size += _HEADER + length
