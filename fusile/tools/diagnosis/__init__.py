"""Finding the user's line at which a result leaves NumPy's, or at which a NaN is born."""
