"""The composed operations, each as a branch-free sequence of primitives in f32.

The coefficients are weighted minimax fits, lowest power first.
"""

from emmy.passes.numerics.recipes import exponentials, remainders, trigonometry

RECIPES = {**exponentials.RECIPES, **trigonometry.RECIPES, **remainders.RECIPES, "stop_gradient": lambda x: x}
