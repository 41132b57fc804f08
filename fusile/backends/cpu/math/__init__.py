"""Math functions of float32 and float64 values, as inline vector code. docs/math.md has their methods and errors."""
