"""An Agg canvas that rasterizes each distinct text once per process.

Text takes half of a small figure's drawing time, and the plots of a sweep's jobs share most of it.
"""

import functools
import math
from typing import Any

import numpy as np
from matplotlib.backend_bases import GraphicsContextBase
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.font_manager import FontProperties
from numpy.typing import NDArray

_CACHE_SIZE = 4096


@functools.lru_cache(_CACHE_SIZE)
def _measure_text(text: str, font: FontProperties, dpi: float) -> tuple[float, float, float]:
    return RendererAgg(1, 1, dpi).get_text_width_height_descent(text, font, False)


@functools.lru_cache(_CACHE_SIZE)
def _rasterize_text(text: str, font: FontProperties, dpi: float) -> tuple[NDArray, int]:
    """Return the opacity of horizontal `text`, and the padding around its baseline in pixels."""
    width, height, _ = _measure_text(text, font, dpi)
    padding = math.ceil(max(height, font.get_size_in_points() * dpi / 72)) + 2
    renderer = RendererAgg(math.ceil(width) + 2 * padding, 2 * padding, dpi)
    renderer.draw_text(renderer.new_gc(), padding, padding, text, font, 0)
    return np.asarray(renderer.buffer_rgba())[..., 3].copy(), padding


class _CachingRenderer(RendererAgg):
    """Draws horizontal plain text from the cache, with its origin rounded to a pixel."""

    # Fonts are mutable, so the caches receive copies.
    def get_text_width_height_descent(
        self, s: str, prop: FontProperties, ismath: Any
    ) -> tuple[float, float, float]:
        if ismath:
            return super().get_text_width_height_descent(s, prop, ismath)
        return _measure_text(s, prop.copy(), self.dpi)

    def draw_text(
        self,
        gc: GraphicsContextBase,
        x: float,
        y: float,
        s: str,
        prop: FontProperties,
        angle: float,
        ismath: Any = False,
        mtext: Any = None,
    ) -> None:
        if ismath or angle:
            super().draw_text(gc, x, y, s, prop, angle, ismath, mtext)
            return
        opacity, padding = _rasterize_text(s, prop.copy(), self.dpi)
        image = np.empty((*opacity.shape, 4), np.uint8)
        *color, alpha = gc.get_rgb()
        image[..., :3], image[..., 3] = np.multiply(color, 255).round(), opacity[::-1] * alpha
        # `draw_text` counts y from the top, and `draw_image` from the bottom.
        self.draw_image(gc, round(x) - padding, int(self.height) - round(y) - padding, image)


class PngCanvas(FigureCanvasAgg):
    """Attaches itself to a figure, whose `savefig` then uses the cache for PNG files."""

    def get_renderer(self) -> RendererAgg:
        size = *self.get_width_height(physical=True), self.figure.dpi
        renderer = getattr(self, "renderer", None)
        if renderer is None or (renderer.width, renderer.height, renderer.dpi) != size:
            renderer = self.renderer = _CachingRenderer(*size)
        return renderer
