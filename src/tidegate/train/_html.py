"""A training run as one page: the learning curves, with deaths and returns marked on them."""

from __future__ import annotations

import math
from html import escape

from tidegate.train._result import Result

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 740, 24, 250
_COLOURS = ("#2f7ed8", "#d98a00", "#8a5cd0", "#139c9c")
_MARKS = {"death": "#d6453d", "return": "#2e9e57"}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 48rem; margin: 2rem auto; padding: 0 1rem }
svg { width: 100% } text { font-size: 12px }
td, th { padding: .2rem .8rem .2rem 0; text-align: left; vertical-align: top }
"""


def _chart(result: Result, title: str, series: dict[str, list[float]]) -> str:
    values = [value for line in series.values() for value in line if math.isfinite(value)] or [0]
    low, high, last = min(values), max(values), max(1, len(result.history) - 1)

    def x(index: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * min(index, last) / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / ((high - low) or 1), 1)

    def text(left: float, top: float, words: str, anchor: str, fill: str = "currentColor") -> str:
        place = f'x="{left}" y="{top}" text-anchor="{anchor}"'
        return f'<text {place} fill="{fill}">{escape(words)}</text>'

    parts = []
    for step in range(5):
        value, index = low + (high - low) * step / 4, round(last * step / 4)
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#8884"/>')
        parts.append(text(_LEFT - 8, y(value) + 4, f"{value:.3g}", "end"))
        parts.append(text(x(index), _BOTTOM + 18, str(index), "middle"))
    parts.append(text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, "round", "middle"))
    for event in (event for event in result.events if event.kind in _MARKS):
        colour, at = _MARKS[event.kind], x(event.round)
        parts.append(
            f'<path class="{event.kind}" d="M{at} {_TOP}V{_BOTTOM}" stroke="{colour}" '
            f'stroke-dasharray="4 3"><title>{escape(event.message)}</title></path>'
        )
        parts.append(
            text(at, _TOP - 8, event.kind, "end" if event.kind == "death" else "start", colour)
        )
    for number, (name, line) in enumerate(series.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        points = " ".join(f"{x(i)},{y(v)}" for i, v in enumerate(line) if math.isfinite(v))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        parts.append(text(_RIGHT, _TOP + 16 * (number + 1), name, "end", colour))
    return f'<h2>{escape(title)}</h2><svg viewBox="0 0 760 295" role="img">{"".join(parts)}</svg>'


def render(result: Result, title: str) -> str:
    """Metrics must be named "dataset-metric", with no hyphen in the dataset's name."""
    charts: dict[str, dict[str, list[float]]] = {}
    for name in result.history[0].metrics if result.history else ():
        dataset, _, metric = name.partition("-")
        line = [finished.metrics.get(name, math.nan) for finished in result.history]
        charts.setdefault(metric, {})[dataset] = line
    rows = "".join(
        f"<tr><td>{event.round}<td>{event.seconds:.1f}<td>{event.kind}<td>{escape(event.message)}"
        for event in result.events
    )
    events = f"<table><tr><th>Round<th>Seconds<th>Event<th>What happened{rows}</table>"
    seconds = sum(finished.seconds for finished in result.history)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
        f'content="width=device-width"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"<h1>{escape(title)}</h1><p>{len(result.history)} rounds in {seconds:.1f} s.</p>"
        + "".join(_chart(result, metric, series) for metric, series in charts.items())
        + f"<h2>Events</h2>{events if rows else '<p>No worker died, or joined late.</p>'}"
    )
