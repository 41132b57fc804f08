"""What describes a sample: its moments, its quantiles and its histograms."""

from fusile.frontend.numpy.statistics import covariance, histograms, moments, quantiles  # noqa: F401
