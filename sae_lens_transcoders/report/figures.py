"""The report's plots. Plotly renders some HTML in labels, so all user text is escaped."""

import html
from collections import Counter
from typing import Any

import plotly.graph_objects as go

from sae_lens_transcoders.decisions.causal import Formation, SweepPoint
from sae_lens_transcoders.graphs.circuits import Circuit, Node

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


def circuit_figure(circuit: Circuit) -> Any:
    """Tokens run from left to right and layers upwards. Nodes in one place form a row."""
    figure, nodes = _figure("", "Layer"), circuit.nodes
    xs, ticks = _columns(nodes)
    layers = sorted({node.layer for node in nodes})
    ys = [layers.index(node.layer) for node in nodes]
    for edge in circuit.edges:
        ends = edge.source, edge.target
        width = 0.5 + 4 * abs(edge.weight / circuit.edges[0].weight)
        figure.add_scatter(
            x=[xs[i] for i in ends],
            y=[ys[i] for i in ends],
            mode="lines",
            line={"color": BLUE if edge.weight > 0 else ORANGE, "width": width},
            opacity=0.4,
            hoverinfo="skip",
        )
    largest = max((abs(node.attribution) for node in nodes), default=0) or 1
    figure.add_scatter(
        x=xs,
        y=ys,
        mode="markers+text",
        text=["error" if node.feature is None else str(node.feature) for node in nodes],
        textposition=["bottom center" if y == 0 else "top center" for y in ys],
        textfont_size=11,
        hovertext=[
            f"attribution {n.attribution:.3g}, activation {n.activation:.3g}" for n in nodes
        ],
        hoverinfo="text",
        marker={
            "size": [9 + 21 * (abs(node.attribution) / largest) ** 0.5 for node in nodes],
            "color": [BLUE if node.attribution > 0 else ORANGE for node in nodes],
            "symbol": ["diamond-open" if node.feature is None else "circle" for node in nodes],
            "line": {"width": 2},
            "opacity": 1,
        },
    )
    labels = [f"{html.escape(repr(circuit.tokens[p])[1:-1], quote=False)}<br>{p}" for p in ticks]
    figure.update_xaxes(
        tickvals=list(ticks.values()), ticktext=labels, showgrid=False, zeroline=False
    )
    figure.update_yaxes(
        tickvals=list(range(len(layers))),
        ticktext=layers,
        range=[-0.3, len(layers) - 0.6],
        zeroline=False,
    )
    return figure.update_layout(showlegend=False, height=140 + 110 * len(layers)).to_plotly_json()


def _columns(nodes: list[Node]) -> tuple[list[float], dict[int, float]]:
    """Each node's x, and the centre of each position's column."""
    crowds, centres, edge = Counter((node.position, node.layer) for node in nodes), {}, 0.0
    for position in sorted({node.position for node in nodes}):
        width = max(count for (place, _), count in crowds.items() if place == position) + 0.5
        centres[position], edge = edge + width / 2, edge + width
    placed: Counter[tuple[int, int]] = Counter()
    xs = []
    for node in nodes:
        key = node.position, node.layer
        xs.append(centres[node.position] + placed[key] - (crowds[key] - 1) / 2)
        placed[key] += 1
    return xs, centres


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
