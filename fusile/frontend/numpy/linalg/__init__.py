"""`np.linalg`. Its factorisations are loops over arrays of fixed shape, and leading axes are a stack of matrices."""

from fusile.frontend.numpy.linalg import (  # noqa: F401
    cholesky,
    cross,
    eigenvalues,
    householder,
    least_squares,
    norms,
    singular_values,
    systems,
)
