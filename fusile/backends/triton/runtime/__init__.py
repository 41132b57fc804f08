"""What it takes to compile and run Triton source by a launch plan.

Bundles carry a copy of this package. So it imports only the standard library, NumPy, Triton, `fusile.errors` and
`fusile.dialects.sizes`, and it names dtypes by strings, since NumPy alone has no bfloat16.
"""
