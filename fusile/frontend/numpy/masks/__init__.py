"""Arrays with an axis whose length only the program knows, such as `x[mask]`, `np.nonzero(x)[0]` and `x[:k]`.

Each is kept at its greatest size beside a mask. The modules here wrap the plain implementations, so they load last.
"""

from fusile.frontend.numpy.masks import (  # noqa: F401
    elementwise,
    finding,
    ordered,
    products,
    reductions,
    shapes,
    statistics,
    subscripts,
    systems,
)
