"""Colors, style and file output shared by all plots.

pyplot is avoided because it keeps a reference to every figure and needs a display.
"""

import io
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dsn_cli.files import write_bytes
from dsn_cli.png_canvas import PngCanvas

BLUE, ORANGE, GREEN, GRAY = "#0072b2", "#d55e00", "#009e73", "#999999"

matplotlib.rcParams.update(
    {
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,  # journals reject Type 3 fonts
    }
)


def escape_label(text: str) -> str:
    """Escape `text` so that matplotlib neither parses it as math nor omits it from a legend."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def format_label(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` characters, and escape it."""
    return escape_label(text if len(text) <= max_length else text[: max_length - 1] + "…")


def limit_x_ticks(axes: Axes, is_integer: bool = False) -> None:
    """Give the linear x axis at most five ticks, so that labels such as 0.0002 do not overlap.

    With `is_integer`, the ticks are integers.
    """
    axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10], integer=is_integer)


def save_figure(figure: Figure, path: Path, dpi: int = 100, with_pdf: bool = True) -> None:
    """Save `figure` as the PNG file `path`.

    With `with_pdf`, also write a PDF file with the same stem, which takes three times as long.
    """
    png_buffer = io.BytesIO()
    PngCanvas(figure)
    if layout_engine := figure.get_layout_engine():  # `savefig` would draw everything twice for it
        figure.set_dpi(dpi)
        layout_engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(png_buffer, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
    write_bytes(path, png_buffer.getvalue())
    if with_pdf:
        pdf_buffer = io.BytesIO()
        figure.savefig(pdf_buffer, format="pdf", dpi=200)
        write_bytes(path.with_suffix(".pdf"), pdf_buffer.getvalue())
