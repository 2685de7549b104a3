"""Draws a pipeline's stages and streams as SVG. It carries its own colours, for notebooks; the page overrides them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from voltray.core.plan import Plan
from voltray.observability.markup import as_html, tag
from voltray.observability.monitor import Reading, StageReading
from voltray.observability.stages import Stage, stages_of
from voltray.observability.words import amount

_WIDTH, _ACROSS, _DOWN, _MARGIN = 164, 66, 26, 12
_WIDEST_TO_SHRINK = 1900
"""A wider graph scrolls, or its text could not be read."""
_INK, _FAINT, _LINE = "#1c2330", "#667085", "#a9b2c1"
Place = tuple[int, int]


def notebook_html(plan: Plan) -> str:
    return as_html(tag("div", tag("b", plan.name), tag("br"), draw(stages_of(plan)), style="overflow-x: auto"))


def draw(stages: Mapping[str, Stage], reading: Reading | None = None) -> Element:
    live = {each.stage.name: each for each in reading.stages} if reading else {}
    height = 92 if live else 54
    places = {
        name: (_MARGIN + column * (_WIDTH + _ACROSS), _MARGIN + row * (height + _DOWN))
        for name, (column, row) in _grid(stages).items()
    }
    parts = []
    for name, stage in stages.items():
        parts += [_stream(places[each], places[name], height, live.get(name), each) for each in stage.before]
    for name, stage in stages.items():
        blame = reading.verdict if reading and reading.verdict.stage == name else None
        label = blame and (blame.status if blame.level == "bad" else "bottleneck")
        style = "" if not blame else " blamed bad" if blame.level == "bad" else " blamed warning"
        box = _box(stage, height, live.get(name), label)
        parts.append(tag(f"g.stage{style}", *box, transform=f"translate{places[name]}", data_stage=name))
    width = max(x for x, _ in places.values()) + _WIDTH + _MARGIN
    bottom = max(y for _, y in places.values()) + height + _MARGIN
    size = {"viewBox": f"0 0 {width} {bottom}", "width": width, "height": bottom}
    name = "svg.graph shrinks" if width <= _WIDEST_TO_SHRINK else "svg.graph"
    return tag(name, *parts, role="img", aria_label="The pipeline's stages", font_family="sans-serif", **size)


def _grid(stages: Mapping[str, Stage]) -> dict[str, Place]:
    """Each branch gets a row of its own. Sinks that no stream leads to stand at the foot of the last column."""
    columns: dict[str, int] = {}
    after = defaultdict(list)
    for name, stage in stages.items():
        columns[name] = max((columns[each] + 1 for each in stage.before), default=0)
        for each in stage.before:
            after[each].append(name)
    grid: dict[str, Place] = {}

    def place(name: str, row: int) -> int:
        """Returns the last row that it and all after it take."""
        grid[name] = columns[name], row
        last = row - 1
        for each in after[name]:
            last = last if each in grid else place(each, last + 1)
        return max(row, last)

    place(next(iter(stages)), 0)
    column, row = max(grid.values())
    aside = [name for name in stages if name not in grid]
    return grid | {name: (column, row + number) for number, name in enumerate(aside, start=1)}


def _stream(start: Place, end: Place, height: int, live: StageReading | None, sender: str) -> Element:
    x1, y1, x2, y2 = start[0] + _WIDTH, start[1] + height // 2, end[0], end[1] + height // 2
    bend = x2 - _ACROSS
    path = f"M{x1} {y1}H{bend}C{bend + 30} {y1} {bend + 14} {y2} {x2 - 14} {y2}H{x2 - 7}"
    pressure = live.backpressure[sender] if live else 0
    style = " pressed" if pressure >= 0.1 else " flowing" if live and live.rate else ""
    label = [
        tag("text", text, x=x2 - _ACROSS // 2, y=y2 + offset, text_anchor="middle", font_size=11)
        for text, offset in ((f"{pressure:.0%}", 20), ("blocked", 33))
        if pressure >= 0.1
    ]
    return tag(
        f"g.stream{style}",
        tag("path.line", d=path, fill="none", stroke=_LINE, stroke_width=2 + 2.0 * pressure),
        tag("path.head", d=f"M{x2 - 9} {y2 - 5}l9 5l-9 5z", fill=_LINE),
        *label,
    )


def _box(stage: Stage, height: int, live: StageReading | None, blame: str | None) -> Iterator[Element]:
    about = " · ".join(filter(None, [stage.role if stage.name != stage.role else stage.kind, stage.topic]))
    yield tag("title", f"{stage.name} ({about})")
    yield tag("rect.box", width=_WIDTH, height=height, rx=9, fill="#fff", stroke=_LINE)
    yield tag("text.name", _cut(stage.name, 18), x=12, y=23, font_size=14, font_weight=600, fill=_INK)
    yield tag("text.about", _cut(about, 24), x=12, y=40, font_size=11.5, fill=_FAINT)
    if live:
        yield tag("text.rate", f"{amount(live.rate)}/s", x=12, y=67, font_size=17, font_weight=600)
        yield tag("text.about", f"{live.busy:.0%} busy", x=_WIDTH - 12, y=67, font_size=11.5, text_anchor="end")
        yield tag("rect.track", x=12, y=76, width=_WIDTH - 24, height=5, rx=2.5)
        yield tag("rect.fill", x=12, y=76, width=(_WIDTH - 24) * float(live.busy), height=5, rx=2.5)
    if blame:
        yield tag("rect.flag", x=_WIDTH - 86, y=-9, width=78, height=18, rx=9)
        yield tag("text.flag", blame, x=_WIDTH - 47, y=4, font_size=11, font_weight=600, text_anchor="middle")


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
