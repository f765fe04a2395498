"""HTML and SVG, with all text escaped.

Text and lines take the page's own colour, and every fill is translucent, so one picture suits light and dark themes.
"""

import os
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

_STYLE = """
.emmy {font: 13px/1.45 system-ui, sans-serif}
.emmy p {margin: .5em 0; max-width: 62em}
.emmy summary {cursor: pointer; font-weight: 600; padding: .3em 0}
.emmy svg {display: block; max-width: 100%; height: auto; margin-bottom: 1em}
.emmy svg text {fill: currentColor; font: 11px system-ui, sans-serif; dominant-baseline: central; pointer-events: none}
.emmy svg rect {stroke: currentColor; stroke-opacity: .3; stroke-width: .5}
.emmy .code {font: 12px/1.4 ui-monospace, monospace; white-space: pre; overflow: auto; max-height: 11.5em; tab-size: 2}
.emmy .code.whole {max-height: 36em}
.emmy .code.source {white-space: pre-wrap; font-weight: 600}
.emmy .row {display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 1.2em; padding: .4em 0;
  border-top: 1px solid #8886}
.emmy .faint {opacity: .7; overflow-wrap: anywhere}
.emmy .note {border-left: 3px solid #4e8fd9; padding-left: .5em; margin-top: .3em}
"""
_HUES = (212, 30, 135, 350, 270, 52, 180, 312)
CHARACTER_WIDTH = 6.5
GREY = "#8882"


@dataclass(frozen=True, repr=False)
class Picture:
    """A notebook shows it, and `.save` writes it as a page for a browser."""

    html: str

    def __repr__(self) -> str:
        return "<a picture: show it in a notebook, or call .save('picture.html')>"

    def _repr_html_(self) -> str:
        return f'<div class="emmy"><style>{_STYLE}</style>{self.html}</div>'

    def save(self, path: str | os.PathLike[str]) -> None:
        head = '<!DOCTYPE html><meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>Emmy</title>'
        Path(path).write_text(head + self._repr_html_(), encoding="utf-8")


def colour(number: int, strength: float = 0.45) -> str:
    return f"hsla({_HUES[number % len(_HUES)]}, 75%, 55%, {strength})"


def prose(text: str) -> str:
    """Escaped, with what stands between backticks set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def paragraph(text: str) -> str:
    return f"<p>{prose(text)}</p>"


def block(text: str, classes: str) -> str:
    # Jupyter would set whatever stands between two dollar signs, as PTX's labels do, as mathematics.
    return f'<div class="{classes} tex2jax_ignore mathjax_ignore">{escape(text)}</div>'


class Canvas:
    """An SVG that grows to hold what is drawn on it."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._shapes: list[str] = []
        self._width = self._height = 0.0

    def box(self, x: float, y: float, width: float, height: float, fill: str, label: str = "", tip: str = "") -> None:
        """The label is left out where it would not fit. The tip shows under the pointer."""
        title = f"<title>{escape(tip)}</title>" if tip else ""
        self._shapes.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}">{title}</rect>'
        )
        self._reach(x + width, y + height)
        if label and len(label) * CHARACTER_WIDTH <= width and height >= 11:
            self.text(x + width / 2, y + height / 2, label, "middle")

    def text(self, x: float, y: float, text: str, anchor: str = "start") -> None:
        self._shapes.append(f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>')
        self._reach(x + len(text) * CHARACTER_WIDTH * {"start": 1, "middle": 0.5, "end": 0}[anchor], y + 8)

    def _reach(self, x: float, y: float) -> None:
        self._width, self._height = max(self._width, x + 1), max(self._height, y + 1)

    def svg(self) -> str:
        size = f'width="{self._width:g}" viewBox="-1 -1 {self._width + 1:g} {self._height + 1:g}"'
        return f'<svg {size} role="img" aria-label="{escape(self._description)}">{"".join(self._shapes)}</svg>'
