"""Count the rows and tokens of a source, so that a user can check that it was read as intended."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from sae_lens_transcoders.data.conversation import Conversation
from sae_lens_transcoders.data.documents import Document


@dataclass
class Census:
    """Running counts of what has been read from one source. `str()` gives a one-line summary."""

    shapes: Counter[str] = field(default_factory=Counter)
    """The number of rows of each shape, such as "text", "messages" or "Hermes"."""
    totals: Counter[str] = field(default_factory=Counter)
    """The numbers of turns, calls, tools, tokens, repeated prefix tokens and skipped rows."""

    def add(self, document: Document) -> None:
        self.shapes[document.content.shape] += 1
        self.totals["tokens"] += len(document.tokens)
        if isinstance(chat := document.content.value, Conversation):
            self.totals.update(
                turns=len(chat.messages), calls=len(chat.calls), tools=len(chat.tools)
            )

    def add_skipped(self) -> None:
        self.totals["skipped"] += 1

    def to_dict(self) -> dict[str, Any]:
        return {"shapes": dict(self.shapes), "totals": dict(self.totals)}

    @classmethod
    def from_dict(cls, counts: dict[str, Any]) -> Census:
        return cls(**{name: Counter(some) for name, some in counts.items()})

    def __str__(self) -> str:
        totals = self.totals
        shapes = ", ".join(f"{shape} {n:,}" for shape, n in self.shapes.most_common())
        text = f"{self.shapes.total():,} rows ({shapes}), {totals['tokens']:,} tokens"
        if totals["turns"]:
            text += ", {turns:,} turns, {calls:,} calls, {tools:,} tools".format_map(totals)
        if totals["repeated"]:
            text += (
                f"; {totals['repeated'] / totals['tokens']:.0%} of tokens repeat an earlier start"
            )
        if totals["skipped"]:
            text += f"; {totals['skipped']:,} bad rows skipped"
        return text
