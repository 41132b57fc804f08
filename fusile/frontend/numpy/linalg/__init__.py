"""`np.linalg`'s factorisations, as loops over arrays of fixed shape. Leading axes are a stack of matrices."""

from fusile.frontend.numpy.linalg import cholesky, eigenvalues, householder, least_squares, singular_values, systems  # noqa: F401
