"""Finding which interval between sorted edges each value lies in. One outside them all gets the nearest."""

from __future__ import annotations

from fusile.dialects.sizes import product
from fusile.dialects.types import FLOAT64, INT32, INT64
from fusile.frontend.arrays import Tracer
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.algorithms import branch, pick
from fusile.frontend.numpy.common import converted, np_, positions, size_scalar, without_derivative
from fusile.frontend.trace import current

_WORTH_A_BRANCH = 4096


def bin_of(x: Tracer, edges: Tracer) -> Tracer:
    """Edges are often evenly spaced, so for many values it pays to see whether the search can be spared."""
    x, edges, hint = without_derivative(x), without_derivative(edges), current().hint

    def search() -> list[Tracer]:
        return [np_.searchsorted(edges[1:-1], x, "right")]

    if hint(product(x.sizes)) < max(_WORTH_A_BRANCH, hint(edges.sizes[0])):
        return search()[0]
    are_equal = (abs(_place(edges, edges) - positions(edges.sizes, 0)) < 0.25).all()
    return branch(are_equal, lambda: [bin_among_equals(x, edges)], search)[0]


def bin_among_equals(x: Tracer, edges: Tracer) -> Tracer:
    """For edges so even that arithmetic is at most one bin out. The edges have the last word."""
    last = size_scalar(edges.sizes[0] - 2)
    # Few CPUs convert a vector of floats to 64-bit integers.
    narrow = INT32 if current().holds(2**31 - edges.sizes[0]) else INT64
    place = np_.clip(_place(without_derivative(x), without_derivative(edges)), 0, last)
    guess = place.astype(narrow).astype(INT64)
    return np_.clip(guess - (x < pick(edges, 0, guess)) + (x >= pick(edges, 0, guess + 1)), 0, last)


def bin_along_line(z: Tracer, edges: Tracer, is_inside: Tracer) -> Tracer:
    """NumPy's rule for complex numbers: project onto the line of the edges, and move by one bin if the order disagrees.

    A number that is between the outer edges in order can project beyond them, and NumPy then raises.
    """
    z, edges, count = without_derivative(z), without_derivative(edges), size_scalar(edges.sizes[0] - 1)
    first, last = (pick(edges, 0, at) for at in (size_scalar(0), count))
    place = np_.where(is_inside, np_.trunc(((z - first) / (last - first)).real * converted(count, z.real.dtype)), 0)
    message = "A complex number projects outside the equal bins of the histogram."
    bounds.require(~((place <= count) & (place >= -1 - count)).all(), IndexError, lambda _: message)
    bounds.require((place < 0).any(), ValueError, lambda _: message)
    guess = np_.clip(place.astype(INT64), 0, count - 1)
    guess = np_.clip(guess - (z < pick(edges, 0, guess)), 0, count - 1)
    return np_.minimum(guess + (z >= pick(edges, 0, guess + 1)), count - 1)


def _place(x: Tracer, edges: Tracer) -> Tracer:
    """How many bins of the mean width lie between the first edge and each value."""
    count = size_scalar(edges.sizes[0] - 1)
    first, last = (converted(pick(edges, 0, at), FLOAT64) for at in (size_scalar(0), count))
    return (converted(x, FLOAT64) - first) / (last - first) * count
