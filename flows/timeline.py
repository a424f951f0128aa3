"""A small picture of when each chunk ran, for a report. It holds only numbers and our own words."""

import base64
from collections.abc import Mapping

from prefect_chunks.engine.execution.chunk import Outcome

_MOST_BARS = 200
_LEFT, _WIDTH, _TALLEST, _LANE = 80, 470, 120, 12
_GREEN, _RED, _GREY = "#2e9e5b", "#d9453d", "#7c818b"  # Legible in both of the UI's themes.


def timeline(outcomes: Mapping[int, Outcome]) -> str:
    """An SVG data URL with a bar a chunk. Of many chunks, it shows a sample and the failed ones."""
    ran = [outcome for _, outcome in sorted(outcomes.items())]
    start = min(outcome.started for outcome in ran)
    seconds = max(max(outcome.ended for outcome in ran) - start, 1e-3)
    height = min(_TALLEST, _LANE * len(ran))

    def bar(lane: int) -> str:
        outcome = ran[lane]
        x = _LEFT + _WIDTH * (outcome.started - start) / seconds
        width = max(2, _WIDTH * (outcome.ended - outcome.started) / seconds)
        y, thickness = 4 + height * lane / len(ran), max(1.5, 0.8 * height / len(ran))
        colour = _GREEN if outcome.saved else _RED if outcome.problem else _GREY
        box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{thickness:.1f}"'
        return f'<rect {box} fill="{colour}"/>'

    failed = [lane for lane, outcome in enumerate(ran) if outcome.problem][:_MOST_BARS]
    lanes = dict.fromkeys([*range(0, len(ran), -(-len(ran) // _MOST_BARS)), *failed])
    legend = f'<tspan fill="{_GREEN}">■</tspan> computed'
    legend += f' <tspan fill="{_RED}">■</tspan> failed' * bool(failed)
    labels = [
        (0, 13, "start", f"chunk {min(outcomes)}"),
        (0, height + 3, "start", f"chunk {max(outcomes)}" * (len(ran) > 1)),
        (_LEFT, height + 20, "start", "0 s"),
        (_LEFT + _WIDTH // 2, height + 20, "middle", legend),
        (_LEFT + _WIDTH, height + 20, "end", f"{seconds:,.1f} s"),
    ]
    words = "".join(f'<text x="{x}" y="{y}" text-anchor="{a}">{t}</text>' for x, y, a, t in labels)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 10}" '
        f'height="{height + 26}" font-family="sans-serif" font-size="12" fill="{_GREY}">'
        f"{''.join(map(bar, lanes))}{words}</svg>"
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
