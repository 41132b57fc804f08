"""Programs in the style of working scientific NumPy. None imports fusile, or was written to suit it."""
