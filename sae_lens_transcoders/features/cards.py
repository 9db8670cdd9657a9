"""What a feature means: where in a corpus it fires, and which tokens it promotes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Excerpt:
    """The tokens around one firing of a feature, which is at `tokens[peak]`."""

    tokens: list[str]
    activations: list[float]
    peak: int
    source: str
    span: str | None
    """In a conversation, the turn or the tool's schema that the firing is in."""

    @property
    def activation(self) -> float:
        return self.activations[self.peak]


@dataclass(frozen=True, repr=False)
class Card:
    layer: int
    feature: int
    label: str
    """A hint, made by counting tokens: "what it fires on (near a word) → what it promotes"."""
    firing_rate: float
    firing_rates: dict[str, float]
    """By source."""
    max_activation: float
    histogram: list[int]
    """Of the positive activations, between `bin_edges`. Both are empty if there are none."""
    bin_edges: list[float]
    contexts: list[Excerpt]
    """The strongest, without repeats."""
    samples: list[Excerpt]
    """Random firings that are weaker than all those, each from another bin."""
    peak_tokens: list[tuple[str, float]]
    """The tokens on which it gets highest, each with its largest activation there."""
    promotes: list[str]
    """The tokens whose logits its decoder row raises most, through the final norm alone."""
    suppresses: list[str]
    score: float | None = None
    """In a search, what it was ranked by."""

    def __repr__(self) -> str:
        return f"<Card {self.layer}:{self.feature} {self.label!r}>"


@dataclass(frozen=True)
class Profiles:
    """Some cards, and what they were measured on."""

    model: str
    data: str
    n_tokens: int
    """Read, before each layer's attention sinks are left out."""
    profiles: list[Card]
