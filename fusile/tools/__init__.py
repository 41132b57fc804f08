"""Tools for looking inside: the command line, benchmark and check."""
