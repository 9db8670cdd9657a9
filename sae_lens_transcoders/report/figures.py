"""The report's plots. They hold no text of the user's, since Plotly renders HTML in labels."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from sae_lens_transcoders.decisions.causal import Formation, SweepPoint
from sae_lens_transcoders.decisions.fixes import FixCheck
from sae_lens_transcoders.decisions.mechanism import Mechanism

BLUE, ORANGE, GREY, INK = "#2563c9", "#d9601a", "#9aa3b2", "#1d2433"


def sweep_figure(points: list[SweepPoint], verb_points: list[SweepPoint], chosen: int) -> Any:
    figure = _figure("Layer whose input is patched", "Recovery")
    layers, flips = [p.layer for p in points], [p.effect.flips for p in points]
    figure.add_scatter(
        x=layers + layers[::-1],
        y=[e.high for e in flips] + [e.low for e in flips[::-1]],
        fill="toself",
        fillcolor="rgba(37, 99, 201, 0.12)",
        mode="none",
        hoverinfo="skip",
        showlegend=False,
    )
    for name, some, measure, line in [
        ("Prompts that flip", points, "flips", {"color": BLUE}),
        ("Margin gap closed", points, "margin", {"color": GREY, "dash": "dot"}),
        ("Prompts that flip (patched at the verb)", verb_points, "flips", {"color": ORANGE}),
    ]:
        if some:
            values = [getattr(point.effect, measure).value for point in some]
            figure.add_scatter(x=layers, y=values, name=name, line=line, mode="lines+markers")
    figure.add_vline(chosen, line={"color": INK, "width": 1, "dash": "dash"})
    return figure.update_yaxes(tickformat=".0%").to_plotly_json()


def formation_figure(formation: Formation) -> Any:
    figure = _figure("Layer", "Contribution to the vector")
    for name, values, colour in [
        ("MLP", formation.mlp, BLUE),
        ("Attention", formation.attention, ORANGE),
    ]:
        figure.add_bar(y=values, name=name, marker_color=colour)
    return figure.update_layout(barmode="relative").to_plotly_json()


def lens_figure(mechanism: Mechanism) -> Any:
    figure = _figure("Layer", "Gap under the logit lens")
    figure.add_scatter(
        y=[one.lens_gap for one in mechanism.layers], name="Lens gap", line_color=BLUE
    )
    aucs = [one.probe_auc for one in mechanism.layers]
    figure.add_scatter(y=aucs, name="Probe", line_color=ORANGE, yaxis="y2")
    right = {
        "overlaying": "y",
        "side": "right",
        "title": "AUC",
        "showgrid": False,
        "automargin": True,
    }
    return figure.update_layout(yaxis2=right).to_plotly_json()


def direct_write_figure(mechanism: Mechanism) -> Any:
    figure, layers = _figure("Layer", "Direct write, clean - corrupt"), mechanism.layers
    figure.add_bar(y=[one.mlp_direct_write for one in layers], name="MLP", marker_color=BLUE)
    attention = [one.direct_write - one.mlp_direct_write for one in layers]
    figure.add_bar(y=attention, name="Attention", marker_color=ORANGE)
    return figure.update_layout(barmode="relative").to_plotly_json()


def fix_figure(check: FixCheck) -> Any:
    figure = _figure("Strength", "Turns that are right")
    for name, kind, colour in (("The fix", "fix", BLUE), ("Random vectors", "control", GREY)):
        points = {0.0: check.right_before} | {
            s.strength: getattr(s, kind).right for s in check.sweep
        }
        shares = [points[x] for x in sorted(points)]
        values, lows, highs = np.array([(s.value, s.low, s.high) for s in shares]).T
        bars = {"array": list(highs - values), "arrayminus": list(values - lows), "thickness": 1}
        line = {"name": name, "line_color": colour, "error_y": bars | {"visible": kind == "fix"}}
        figure.add_scatter(x=sorted(points), y=list(values), **line)
    if check.recommended is not None:
        figure.add_vline(check.recommended, line={"color": INK, "width": 1, "dash": "dash"})
    return figure.update_yaxes(tickformat=".0%").to_plotly_json()


def harm_figure(check: FixCheck) -> Any:
    figure, strengths = _figure("Strength", "Nats a token"), [one.strength for one in check.sweep]
    for name, kind, colour in (("KL", "kl", BLUE), ("Added loss", "added_loss", ORANGE)):
        figure.add_scatter(
            x=strengths, y=[getattr(one, kind) for one in check.sweep], name=name, line_color=colour
        )
    return figure.to_plotly_json()


def _figure(x_title: str, y_title: str) -> go.Figure:
    axis = {"gridcolor": "#eceef2", "zerolinecolor": "#d5d9e0", "automargin": True}
    return go.Figure(
        layout={
            "template": "none",
            "height": 320,
            "margin": {"l": 55, "r": 10, "t": 30, "b": 45},
            "font": {"family": "system-ui, sans-serif", "color": INK, "size": 12},
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "x": 0},
            "xaxis": axis | {"title": x_title},
            "yaxis": axis | {"title": y_title},
        }
    )
