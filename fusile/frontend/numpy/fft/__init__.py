"""`np.fft` and `scipy.fft`. docs/fft.md has the method."""

from fusile.frontend.numpy.fft import numpy_fft, scipy_fft  # noqa: F401
