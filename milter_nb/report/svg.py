"""Draws on one pair of axes, in SVG. Colors come from the page's style sheet, by class."""

import math
from collections.abc import Iterable, Mapping
from html import escape
from typing import NamedTuple

_HEIGHT = 270
_LEFT, _TOP, _BOTTOM = 60, 12, 226
_RIGHT_MARGIN = 22


class Axis(NamedTuple):
    """An axis from `low` to `high`. `ticks` maps values to labels."""

    title: str
    low: float
    high: float
    ticks: Mapping[float, str]
    logarithmic: bool = False

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` as a fraction of the axis, clamped to 0..1."""
        scale = math.log if self.logarithmic else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def make_linear_axis(title: str, low: float, high: float, unit: str = "") -> Axis:
    """Return an axis that covers `low` to `high`, extended to at most about eight round ticks."""
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if (high - low) / (factor * magnitude) <= 7)
    ticks = [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Axis(title, ticks[0], ticks[-1], {tick: f"{tick:,.10g}{unit}" for tick in ticks})


def make_log_axis(title: str, low: float, high: float, unit: str = "") -> Axis:
    ticks = [10.0**power for power in range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)]
    return Axis(title, low, high, {tick: f"{tick:g}{unit}" for tick in ticks}, logarithmic=True)


class Plot:
    """An SVG chart, `width` units wide. Each `style` parameter is a CSS class."""

    def __init__(self, x_axis: Axis, y_axis: Axis, width: int = 500) -> None:
        self._x_axis, self._y_axis = x_axis, y_axis
        self._width, self._right = width, width - _RIGHT_MARGIN
        self._elements: list[str] = []
        for tick, label in x_axis.ticks.items():
            self.draw_line("grid", [(tick, y_axis.low), (tick, y_axis.high)])
            self._draw_text("middle", self._scale_x(tick), _BOTTOM + 17, label)
        for tick, label in y_axis.ticks.items():
            self.draw_line("grid", [(x_axis.low, tick), (x_axis.high, tick)])
            self._draw_text("end", _LEFT - 7, self._scale_y(tick) + 4, label)
        self._draw_text("middle", (_LEFT + self._right) / 2, _HEIGHT - 5, x_axis.title)
        self._draw_text("middle", -(_TOP + _BOTTOM) / 2, 11, y_axis.title, rotation=-90)

    def draw_line(self, style: str, points: Iterable[tuple[float, float]]) -> None:
        coordinates = dict.fromkeys(f"{self._scale_x(x)},{self._scale_y(y)}" for x, y in points)
        self._elements.append(f'<polyline class="{style}" points="{" ".join(coordinates)}"/>')

    def draw_dot(self, style: str, x: float, y: float, radius: float = 3) -> None:
        self._elements.append(
            f'<circle class="{style}" cx="{self._scale_x(x)}" cy="{self._scale_y(y)}" r="{radius:.1f}"/>'
        )

    def draw_bar(
        self, style: str, left: float, right: float, top: float, base: float = 0, tooltip: str = ""
    ) -> None:
        """Draw a rectangle in data coordinates, with an optional `tooltip`."""
        outline = (
            f"M{self._scale_x(left)} {self._scale_y(base)}V{self._scale_y(top)}"
            f"H{self._scale_x(right)}V{self._scale_y(base)}"
        )
        title = f"<title>{escape(tooltip)}</title>" if tooltip else ""
        self._elements.append(f'<path class="{style}" d="{outline}">{title}</path>')

    def render_svg(self) -> str:
        label = escape(f"{self._y_axis.title} against {self._x_axis.title}")
        elements = "".join(self._elements)
        return f'<svg viewBox="0 0 {self._width} {_HEIGHT}" role="img" aria-label="{label}">{elements}</svg>'

    def _draw_text(self, anchor: str, x: float, y: float, text: str, rotation: int = 0) -> None:
        attributes = f'x="{x}" y="{y}" text-anchor="{anchor}" transform="rotate({rotation})"'
        self._elements.append(f"<text {attributes}>{escape(text)}</text>")

    def _scale_x(self, value: float) -> float:
        return round(_LEFT + (self._right - _LEFT) * self._x_axis.normalize_value(value), 1)

    def _scale_y(self, value: float) -> float:
        return round(_BOTTOM + (_TOP - _BOTTOM) * self._y_axis.normalize_value(value), 1)
