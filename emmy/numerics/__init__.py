"""What an accumulation mode does to a product: a proven bound, the measured error, and a choice of `promote_every`."""

from emmy.numerics.bound import error_bound
from emmy.numerics.measure import largest_promote_every, measured_error

__all__ = ["error_bound", "largest_promote_every", "measured_error"]
