"""The errors that fusile raises."""


class Error(Exception):
    """Base of every fusile error."""


class IRError(Error):
    """IR that does not parse, or that breaks a rule of its dialect."""
