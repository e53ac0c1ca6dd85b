"""The public functions, which `gradsmith` exports. Start at `derivatives`, and then `compiled`."""

from gradsmith.explain.notebook import add_displays

add_displays()
