"""Results that can show themselves: as a page that opens offline, in a notebook, and as JSON."""

import functools
import html
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, ParamSpec, TypeVar

import jinja2
from plotly.offline import get_plotlyjs

from sae_lens_transcoders.decisions import explanation
from sae_lens_transcoders.features import profiles
from sae_lens_transcoders.files import staged
from sae_lens_transcoders.graphs import circuits
from sae_lens_transcoders.report import figures

FORMAT_VERSION = 1
REPORT, RESULTS, VECTOR = "report.html", "results.json", "vector.safetensors"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"figures": figures, "plotly_source": get_plotlyjs}


class Page:
    template: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        """What `results.json` holds."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}  # type: ignore[call-overload]

    def to_html(self) -> str:
        return _TEMPLATES.get_template(self.template).render(result=self)

    def save(self, folder: str | Path) -> Path:
        """Write `report.html` and `results.json` into a folder without them; returns the page."""
        folder = require_unused(folder)
        with staged(folder) as stage:
            self._write(stage)
        return folder / REPORT

    def _write(self, folder: Path) -> None:
        (folder / REPORT).write_text(self.to_html(), encoding="utf-8")
        (folder / RESULTS).write_text(json.dumps(self.to_dict(), indent=1))

    def _repr_html_(self) -> str:
        # In a frame, so that its styles and the notebook's leave each other alone.
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'


def require_unused(folder: str | Path) -> Path:
    folder = Path(folder).expanduser()
    if folder.is_file() or any((folder / name).exists() for name in (REPORT, RESULTS, VECTOR)):
        raise FileExistsError(f"{folder} is a file or already holds a report. Name another folder.")
    return folder


class ExplanationPage(explanation.Explanation, Page):
    template = "explanation.html"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"vector": VECTOR}

    def _write(self, folder: Path) -> None:
        super()._write(folder)
        self.vector.save(folder / VECTOR)


class ProfilesPage(profiles.Profiles, Page):
    template = "profiles.html"


class CircuitPage(circuits.Circuit, Page):
    template = "circuit.html"


Arguments = ParamSpec("Arguments")
APage = TypeVar("APage", bound=Page)


def _returning(page: type[APage], analyse: Callable[Arguments, Any]) -> Callable[Arguments, APage]:
    @functools.wraps(analyse)
    def analyse_and_present(*args: Arguments.args, **kwargs: Arguments.kwargs) -> APage:
        return page(**vars(analyse(*args, **kwargs)))

    return analyse_and_present


explain = _returning(ExplanationPage, explanation.explain)
profile_features = _returning(ProfilesPage, profiles.profile_features)
trace_circuit = _returning(CircuitPage, circuits.trace_circuit)
