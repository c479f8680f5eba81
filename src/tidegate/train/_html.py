"""A training run as one page: how it ended, its best round, its learning curves and its events."""

from __future__ import annotations

import math
from html import escape
from typing import Any

_MAX_POINTS = 1000
_MARKS = ("death", "return")
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.45 system-ui, sans-serif;
  --c0: #2f7ed8; --c1: #c97a00; --c2: #8a5cd0; --c3: #139c9c; --bad: #d6453d; --good: #2e9e57 }
body { max-width: 48rem; margin: 1.2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem } p { margin: .4rem 0 }
#state { border-left: 4px solid var(--good); padding: .2rem .8rem; background: #8881 }
#state.failed { border-color: var(--bad) }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td, th { padding: .3rem 0; border-bottom: 1px solid #8884; text-align: left }
td + td, th + th { text-align: right; padding-left: .8rem; white-space: nowrap }
figure { margin: .8rem 1.2rem 3rem 3.8rem }
svg { width: 100%; height: 13rem; overflow: visible; display: block }
text { font-size: 13px; fill: currentColor } line { stroke: #8884 }
polyline { fill: none; stroke-width: 2; stroke-linecap: round; vector-effect: non-scaling-stroke }
.death { color: var(--bad) } .return { color: var(--good) }
line[class] { stroke: currentColor; stroke-dasharray: 4 3 }
.legend { display: flex; flex-wrap: wrap; gap: 0 1rem; font-size: .9rem }
ul { list-style: none; padding: 0; margin: 0 }
li { padding: .4rem 0; border-top: 1px solid #8884 }
"""


def render(result: Any, title: str) -> str:
    """Return the page of a `Result`."""
    best = _best_round(result)
    charts = (_chart(result, best, *chart) for chart in _curves_by_metric(result).items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
        f'content="width=device-width, initial-scale=1"><title>{escape(title)}</title>'
        f"<style>{_STYLE}</style><h1>{escape(title)}</h1>"
        f"{_state(result)}{_scores(result, best)}{''.join(charts)}{_events(result)}"
    )


def _state(result: Any) -> str:
    count, seconds = len(result.history), sum(finished.seconds for finished in result.history)
    return (
        f'<div id="state" class="{result.state}"><p><b>{result.state.capitalize()}</b> after '
        f"{count:,} round{'s' * (count != 1)}, in {seconds:.1f} s.</p>"
        + (f"<p>{escape(result.reason)}</p>" if result.reason else "")
        + "<p>No model was saved.</p>" * (result.state == "failed" and result.model is None)
        + "</div>"
    )


def _best_round(result: Any) -> int | None:
    """Return early stopping's choice, or else the best by the metric that it would have watched."""
    if result.best_round is not None or result._watched is None:
        return result.best_round  # type: ignore[no-any-return]
    name, higher_is_better = result._watched
    scores = {each.round: each.metrics.get(name, math.nan) for each in result.history}
    scored: list[int] = [index for index, score in scores.items() if not math.isnan(score)]
    return (max if higher_is_better else min)(scored, key=scores.__getitem__, default=None)


def _scores(result: Any, best: int | None) -> str:
    if best is None:
        is_unscored = result.history and not result.history[-1].metrics
        return "<p>Nothing was scored, so there is no best round.</p>" if is_unscored else ""
    at_best, last = result.history[best], result.history[-1]
    rows = "".join(
        f"<tr><td>{escape(name)}<td>{value:.5g}<td>{last.metrics.get(name, math.nan):.5g}"
        for name, value in at_best.metrics.items()
    )
    judge = f"By {escape(result._watched[0])}, and counted" if result._watched else "Counted"
    end = "this round" if result.best_round is not None else f"the last round, {last.round}"
    model = "" if result.model is None else f" The model ends at {end}."
    return (
        f"<h2>Best round: {best}</h2><p>{judge} from 0.{model}</p>"
        f"<table><tr><th>Metric<th>Best round<th>Last round{rows}</table>"
    )


def _curves_by_metric(result: Any) -> dict[str, dict[str, list[float]]]:
    """A curve's name is "dataset-metric", and both halves may hold hyphens of their own."""
    charts: dict[str, dict[str, list[float]]] = {}
    for name in result.history[0].metrics if result.history else ():
        fitting = (dataset for dataset in result._evals if name.startswith(f"{dataset}-"))
        dataset = max(fitting, key=len, default=name.partition("-")[0])
        curve = [finished.metrics.get(name, math.nan) for finished in result.history]
        charts.setdefault(name[len(dataset) + 1 :], {})[dataset] = curve
    return charts


def _chart(result: Any, best: int | None, metric: str, curves: dict[str, list[float]]) -> str:
    """Places are in percent, so that the chart fits any screen while its text keeps its size."""
    values = [value for line in curves.values() for value in line if math.isfinite(value)] or [0]
    low, high, last = min(values), max(values), max(1, len(result.history) - 1)

    def x(index: float) -> float:
        return round(100 * min(index, last) / last, 2)

    def y(value: float) -> float:
        return round(100 - 100 * (value - low) / ((high - low) or 1), 2)

    def upright(kind: str, index: int, words: str) -> str:
        place = f'x1="{x(index)}%" x2="{x(index)}%" y2="100%"'
        return f'<line class="{kind}" {place}><title>{escape(words)}</title></line>'

    parts = []
    for value in {low + (high - low) * step / 4 for step in range(5)}:
        parts.append(f'<line x2="100%" y1="{y(value)}%" y2="{y(value)}%"/>')
        parts.append(f'<text x="-6" y="{y(value)}%" dy="4" text-anchor="end">{value:.3g}</text>')
    for index in {round(last * step / 4) for step in range(5)}:
        parts.append(f'<text x="{x(index)}%" y="100%" dy="20" text-anchor="middle">{index}</text>')
    parts.append('<text x="50%" y="100%" dy="38" text-anchor="middle">round</text>')
    marks = [(e.kind, e.round, e.message) for e in result.events if e.kind in _MARKS]
    marks += [] if best is None else [("best", best, "The best round")]
    parts += [upright(*mark) for mark in marks]
    parts.append('<svg viewBox="0 0 100 100" preserveAspectRatio="none">')
    legend = []
    for number, (name, curve) in enumerate(curves.items()):
        colour = f"var(--c{number % 4})"
        shown = [*range(0, len(curve), len(curve) // _MAX_POINTS + 1), len(curve) - 1]
        points = " ".join(f"{x(i)},{y(curve[i])}" for i in shown if math.isfinite(curve[i]))
        parts.append(f'<polyline points="{points}" style="stroke: {colour}"/>')
        legend.append(f'<b style="color: {colour}">&#9473; {escape(name)}</b>')
    kinds = dict.fromkeys(kind for kind, _, _ in marks)
    legend += [f'<span class="{kind}">&#9482; {kind}</span>' for kind in kinds]
    return (
        f'<h2>{escape(metric)}</h2><div class="legend">{"".join(legend)}</div><figure>'
        f'<svg role="img" aria-label="{escape(metric)} by round">{"".join(parts)}</svg></svg>'
        "</figure>"
    )


def _events(result: Any) -> str:
    items = "".join(
        f'<li><b class="{event.kind}">{event.kind.capitalize()}</b> in round {event.round}, '
        f"at {event.seconds:.1f} s<br>{escape(event.message)}"
        for event in result.events
    )
    return "<h2>Events</h2>" + (
        f"<ul>{items}</ul>" if items else "<p>No worker died or joined late."
    )
