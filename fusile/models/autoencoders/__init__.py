"""Networks that learn a code from which their input can be rebuilt."""
