"""Rolling Python's loops into native ones.

Python runs every turn. The ops of a function wait on a tape until it returns. Then each stretch of turns that differ
only in numbers is written once, as a scan. The ops themselves are compared, so nothing is assumed about the Python.
"""
