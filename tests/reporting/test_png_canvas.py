"""Compares the cached text of PNG files with matplotlib's own rendering."""

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import IdentityTransform

from dsn_cli.png_canvas import PngCanvas


def render_text(canvas_class, text, dpi, **style):
    figure = Figure(figsize=(2, 1.005), dpi=dpi, facecolor="#dddddd")
    figure.text(20, 40, text, transform=IdentityTransform(), **style)
    canvas = canvas_class(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba(), int)


@pytest.mark.parametrize("dpi", [100, 200])
@pytest.mark.parametrize("text", ["log₁₀ of gjÅ|_", "σ(s) = −2.5", "$10^{-3}$"])
def test_cached_text_matches_agg_for_each_style(text, dpi):
    styles = [{}, {"color": "#d55e00"}, {"alpha": 0.5}, {"weight": "bold"}, {"size": 20}]
    for style in [*styles, {"style": "italic"}, {"rotation": 90}]:
        expected = render_text(FigureCanvasAgg, text, dpi, **style)
        assert np.ptp(expected[..., 2]) > 50
        np.testing.assert_allclose(render_text(PngCanvas, text, dpi, **style), expected, atol=2)
