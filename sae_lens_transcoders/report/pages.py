"""Results that can show themselves: as a page that opens offline, in a notebook, and as JSON."""

import functools
import html
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

import jinja2
from plotly.offline import get_plotlyjs

from sae_lens_transcoders.data.words import span_name, spans_by_role
from sae_lens_transcoders.decisions import explanation, fixes
from sae_lens_transcoders.decisions import why as why_module
from sae_lens_transcoders.features import cards, profiles
from sae_lens_transcoders.features.index import feature_index
from sae_lens_transcoders.files import staged
from sae_lens_transcoders.graphs import attribution, circuits, neuronpedia
from sae_lens_transcoders.report import figures, sentences
from sae_lens_transcoders.report.circuit_view import as_graph
from sae_lens_transcoders.report.graph_view import graph_view

FORMAT_VERSION = 1
REPORT, RESULTS, VECTOR = "report.html", "results.json", "vector.safetensors"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_TEMPLATES.globals |= {
    "figures": figures,
    "sentences": sentences,
    "plotly_source": get_plotlyjs,
    "viewer_source": lambda name: (files(__package__) / "viewer" / name).read_text("utf-8"),
    **{one.__name__: one for one in (as_graph, graph_view, span_name, spans_by_role)},
}


class Page:
    template: ClassVar[str]
    results_file: ClassVar[str] = RESULTS
    height: ClassVar[int] = 800
    """In a notebook."""

    def to_dict(self) -> dict[str, Any]:
        """What `results.json` holds."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}  # type: ignore[call-overload]

    def to_html(self) -> str:
        return _TEMPLATES.get_template(self.template).render(result=self)

    def save(self, folder: str | Path) -> Path:
        """Write `report.html` and `results.json` into a folder without them; returns the page."""
        folder = require_unused(folder, self.results_file)
        with staged(folder) as stage:
            self._write(stage)
        return folder / REPORT

    def _write(self, folder: Path) -> None:
        (folder / REPORT).write_text(self.to_html(), encoding="utf-8")
        indent = 1 if self.results_file == RESULTS else None
        (folder / self.results_file).write_text(json.dumps(self.to_dict(), indent=indent))

    def _repr_html_(self) -> str:
        # In a frame, so that its styles and the notebook's leave each other alone.
        style = f"width: 100%; height: {self.height}px; border: 0"
        frame = f'sandbox="allow-scripts allow-downloads" style="{style}"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'


def require_unused(folder: str | Path, results_file: str = RESULTS) -> Path:
    folder = Path(folder).expanduser()
    if folder.is_file() or any((folder / name).exists() for name in (REPORT, results_file, VECTOR)):
        raise FileExistsError(f"{folder} is a file or already holds a report. Name another folder.")
    return folder


class ExplanationPage(explanation.Explanation, Page):
    template = "explanation.html"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"vector": VECTOR}

    def _write(self, folder: Path) -> None:
        super()._write(folder)
        self.vector.save(folder / VECTOR)


class ProfilesPage(cards.Profiles, Page):
    template = "profiles.html"


class Card(cards.Card, Page):
    template, height = "card.html", 560


class Cards(list[cards.Card]):
    """A list of cards that shows itself, and can be saved, as one page."""

    def __init__(self, found: list[cards.Card], index: FeatureIndex) -> None:
        super().__init__(found)
        self._index = index

    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        return Cards(found, self._index) if isinstance(place, slice) else found

    def save(self, folder: str | Path) -> Path:
        return self._page().save(folder)

    def _repr_html_(self) -> str:
        return self._page()._repr_html_()

    def _page(self) -> ProfilesPage:
        return ProfilesPage(**vars(self._index.profiles(list(self))))


class FeatureIndex(feature_index.FeatureIndex):
    __doc__, card_type = feature_index.FeatureIndex.__doc__, Card

    def _listed(self, found: list[cards.Card]) -> Cards:
        return Cards(found, self)


class Graph(neuronpedia.Graph, Page):
    """An attribution graph, which shows itself in a notebook. `BaseGraph` describes its content."""

    template, results_file, height = "graph.html", neuronpedia.FILE, 1000

    def save(self, folder: str | Path) -> Path:
        """Write `report.html` and `graph.json` into a folder without them; returns the latter."""
        return super().save(folder).with_name(self.results_file)


class CircuitPage(circuits.Circuit, Page):
    template = "circuit.html"


@dataclass(frozen=True, repr=False)
class WhyPage(why_module.Why, Page):
    template = "why.html"

    def __post_init__(self) -> None:
        if self.graph is not None:
            own = {one.name: getattr(self.graph, one.name) for one in fields(Graph)}
            object.__setattr__(self, "graph", Graph(**own))

    def __repr__(self) -> str:
        return "\n".join(sentences.about_why(self))

    def to_dict(self) -> dict[str, Any]:
        rest = Page.to_dict(replace(self, graph=None))
        return rest | {
            "graph": self.graph and neuronpedia.FILE,
            "summary": sentences.about_why(self),
        }

    def _write(self, folder: Path) -> None:
        super()._write(folder)
        if self.graph is not None:
            (folder / neuronpedia.FILE).write_text(json.dumps(self.graph.to_dict()))


class FixPage(fixes.FixCheck, Page):
    template = "fix.html"

    def __repr__(self) -> str:
        return "\n".join(sentences.about_fix(self))


def _returning[**Arguments, APage: Page](
    page: type[APage], analyse: Callable[Arguments, Any]
) -> Callable[Arguments, APage]:
    @functools.wraps(analyse)
    def analyse_and_present(*args: Arguments.args, **kwargs: Arguments.kwargs) -> APage:
        return page(**vars(analyse(*args, **kwargs)))

    return analyse_and_present


@functools.wraps(feature_index.index_features)
def index_features(*args: Any, **kwargs: Any) -> FeatureIndex:
    return FeatureIndex(feature_index.index_features(*args, **kwargs).folder)


attribute = _returning(Graph, attribution.attribute)
check_fix = _returning(FixPage, fixes.check_fix)
why = _returning(WhyPage, why_module.why)
explain = _returning(ExplanationPage, explanation.explain)
profile_features = _returning(ProfilesPage, profiles.profile_features)
trace_circuit = _returning(CircuitPage, circuits.trace_circuit)
