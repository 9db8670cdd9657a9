"""The report's plots. They hold no text of the user's, since Plotly renders HTML in labels."""

from typing import Any

import plotly.graph_objects as go

from sae_lens_transcoders.decisions.causal import Formation, SweepPoint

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
