"""The frontend: traces NumPy code into the array dialect and calls the compiled result."""
