"""Pieces of HTML. All text passes through `escape`, and figures are images, so none of a user's can act."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.figure import Figure

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2530; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5dae0 }
p, li, h1, h3, td:last-child { overflow-wrap: anywhere }
img { max-width: 100% }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid #e8ebee; vertical-align: top }
td:last-child { min-width: 5rem }
.better, .not_better, .cannot_tell { padding: .8rem 1rem; font-size: 1.3rem; border-left: .4rem solid }
.better { background: #e6f4ea; border-color: #1e7b3c }
.not_better { background: #fcebea; border-color: #b3261e }
.cannot_tell { background: #fff6e0; border-color: #a06a00 }
"""
LONGEST_LABEL = 40
# An earlier report is recognised by it, so it never changes.
OPENING = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
    """style-src 'unsafe-inline'">"""
)


def page(title: str, body: Iterable[str]) -> str:
    head = f"{OPENING}{tag('title', title)}<style>{STYLE}</style></head>"
    return f"{head}\n<body>{tag('h1', title)}\n{''.join(body)}</body></html>\n"


def tag(name: str, value: Any, style: str = "") -> str:
    text = "" if value is None else f"{value:,.4g}" if isinstance(value, float) and abs(value) < 1e4 else value
    text = f"{text:,.0f}" if isinstance(text, float | int) else str(text)
    opening = f'{name} class="{escape(style)}"' if style else name
    return f"<{opening}>{escape(text)}</{name}>"


def bullets(items: Iterable[str]) -> str:
    return f"<ul>{''.join(tag('li', item) for item in items)}</ul>\n"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(tag("th", name) for name in header), *("".join(tag("td", cell) for cell in row) for row in rows)]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines if line)}</table>\n"


def label(text: str) -> str:
    """Short enough for an axis."""
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 1]}…"


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Dollar signs in labels are no formulas, and the browser sets the text, in whatever script it is."""
    settings: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "offrl"}
    styles = cycler(linestyle=["-", "--", ":"]) * matplotlib.rcParamsDefault["axes.prop_cycle"]
    settings["axes.prop_cycle"] = styles
    with (
        matplotlib.rc_context(settings | {"axes.spines.top": False, "axes.spines.right": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def image(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return f'<p><img alt="{escape(description)}" src="{source}"></p>\n'
