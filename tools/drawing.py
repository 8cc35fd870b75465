"""Charts as SVG. Names stay text, in the reader's fonts, and equal data gives equal bytes."""

import io
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "plan",
    "font.size": 10,
}


def svg_of(draw: Callable[["Figure"], None], width: float, height: float) -> bytes:
    """The size is in inches."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure, svg = Figure(figsize=(width, height), layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    return svg.getvalue()
