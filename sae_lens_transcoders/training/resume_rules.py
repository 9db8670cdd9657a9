"""Whether a resumed run may change a setting. A field says so in its type: `lr: Recipe[float]`."""

from typing import Annotated, Literal, TypeVar, get_type_hints

T = TypeVar("T")
Rule = Literal["must match", "recipe", "free"]

MustMatch = Annotated[T, "must match"]
"""A resume cannot change it. This is also the rule for a field that names none."""
Recipe = Annotated[T, "recipe"]
"""May change, as to extend a run. Among a sweep's checkpoints, it picks out this run's."""
Free = Annotated[T, "free"]
"""May change, and plays no part in choosing a checkpoint."""
Indirect = Annotated[T, "free"]
"""Like `Free`, since what it determines, such as the model or the layers, is compared instead."""


def names_with(rule: Rule, settings_class: type) -> list[str]:
    hints = get_type_hints(settings_class, include_extras=True)
    marks = {name: set(getattr(hint, "__metadata__", ())) for name, hint in hints.items()}
    return [name for name in hints if rule in (marks[name] & {"recipe", "free"} or {"must match"})]
