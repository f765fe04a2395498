"""Pictures of a compiled kernel, in plain HTML and SVG. Each is drawn from its scheduled program."""

from emmy.display.canvas import Picture
from emmy.display.layouts import layouts
from emmy.display.page import listing, page
from emmy.display.shared import shared_memory, swizzles
from emmy.display.timeline import timeline

__all__ = ["Picture", "layouts", "listing", "page", "shared_memory", "swizzles", "timeline"]
