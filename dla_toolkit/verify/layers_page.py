"""The page of `verify --layers`: its tables, with plots in SVG."""

import math
from collections.abc import Sequence
from importlib import resources
from string import Template

from dla_toolkit._util.text import decibels_text, html_table, html_text
from dla_toolkit.compiler.quantize.explain import HISTOGRAM_REACH, Explanation, LayerRow

TitledTable = tuple[str, Sequence[str], list[Sequence[str]]]
"""A title, a header and rows."""

_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN = 1000, 180, 52
_SPARK_WIDTH, _SPARK_HEIGHT = 144, 22
_BAR_WIDTH = 72
_LABELLED = 3


def layers_page(found: Explanation, loadable: str, pins: str, tables: Sequence[TitledTable]) -> str:
    """The page's HTML. `tables` are those of the layers and of the tensors."""
    (layers_title, layers_header, layers), (tensors_title, tensors_header, tensors) = tables
    template = Template(resources.files(__package__).joinpath("layers_page.html").read_text("utf-8"))
    return template.substitute(
        loadable=html_text(loadable),
        outputs=html_table([("output", "SQNR"), *((name, decibels_text(db)) for name, db in found.outputs.items())]),
        pins=html_text(pins),
        plot=_plot(sorted(found.layers, key=lambda row: row.position)),
        layers_title=html_text(layers_title),
        layers=html_table([layers_header, *layers], ["error", *(_share_bar(row.error_share) for row in found.layers)]),
        tensors_title=html_text(tensors_title),
        tensors=html_table(
            [tensors_header, *tensors], ["values", *(_histogram(row.histogram) for row in found.tensors)]
        ),
    )


def _rectangle(kind: str, x: float, y: float, width: float, height: float, title: str = "") -> str:
    tip = f"<title>{html_text(title)}</title>" if title else ""
    return f'<rect class="{kind}" x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}">{tip}</rect>'


def _share_bar(share: float) -> str:
    return f'<svg width="{_BAR_WIDTH}" height="10">{_rectangle("result", 0, 0, share * _BAR_WIDTH, 10)}</svg>'


def _histogram(counts: Sequence[int]) -> str:
    width, margin = _SPARK_WIDTH / len(counts), len(counts) * (1 - 1 / HISTOGRAM_REACH) / 2
    shapes = [_rectangle("range", margin * width, 0, _SPARK_WIDTH / HISTOGRAM_REACH, _SPARK_HEIGHT)]
    for index, count in enumerate(counts):
        if count:
            height = _SPARK_HEIGHT * math.log1p(count) / math.log1p(max(counts))
            kind = "result" if margin <= index + 0.5 < len(counts) - margin else "clipped"
            shapes.append(_rectangle(kind, index * width, _SPARK_HEIGHT - height, width, height))
    return f'<svg width="{_SPARK_WIDTH}" height="{_SPARK_HEIGHT}">{"".join(shapes)}</svg>'


def _plot(rows: Sequence[LayerRow]) -> str:
    """Each layer's share of the error, in running order, with the weights' part on top of the result's."""
    top = max(row.error_share for row in rows) or 1
    width = (_PLOT_WIDTH - _MARGIN) / len(rows)
    shapes = []
    for fraction in (0, 0.5, 1):
        y = _PLOT_HEIGHT * (1 - fraction)
        shapes.append(_rectangle("range", _MARGIN, y, _PLOT_WIDTH - _MARGIN, 1))
        shapes.append(f'<text x="{_MARGIN - 6}" y="{y + 4}" text-anchor="end">{top * fraction:.0%}</text>')
    for index, row in enumerate(rows):
        x, height = _MARGIN + index * width, _PLOT_HEIGHT * row.error_share / top
        tip = f"{row.name}: {row.error_share:.1%}"
        shapes.append(_rectangle("result", x, _PLOT_HEIGHT - height, width * 0.85, height, tip))
        if row.sqnr_db is not None and row.weights_sqnr_db is not None:
            own = height * 10 ** ((row.sqnr_db - row.weights_sqnr_db) / 10)
            shapes.append(_rectangle("weights", x, _PLOT_HEIGHT - height, width * 0.85, own, tip))
    for rank, row in enumerate(sorted(rows, key=lambda row: -row.error_share)[:_LABELLED]):
        x = _MARGIN + (rows.index(row) + 0.5) * width
        y, is_left = _PLOT_HEIGHT * (1 - row.error_share / top), x < _PLOT_WIDTH / 2
        place = f'x="{x + (width + 4) * (1 if is_left else -1):.1f}" y="{max(y + 10, 10 + 14 * rank):.1f}"'
        shapes.append(f'<text {place} text-anchor="{"start" if is_left else "end"}">{html_text(row.name[-60:])}</text>')
    for x, anchor, row in ((_MARGIN, "start", rows[0]), (_PLOT_WIDTH, "end", rows[-1])):
        shapes.append(
            f'<text x="{x}" y="{_PLOT_HEIGHT + 18}" text-anchor="{anchor}">{html_text(row.name[-60:])}</text>'
        )
    box = f"0 -10 {_PLOT_WIDTH} {_PLOT_HEIGHT + 34}"
    return f'<svg viewBox="{box}" role="img" aria-label="Share of the error by layer">{"".join(shapes)}</svg>'
