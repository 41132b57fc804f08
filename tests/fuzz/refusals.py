"""The errors that count as agreement, because the docs say that such a program is refused."""

import fusile as fs

REFUSALS = [
    # Words of the error; the page; its words
    ("The length of `np.arange` needs the value", "numpy.md", "a shape that needs an argument's values"),
    ("bits have no derivative", "transforms.md", "a float rebuilt from `x.view(int)`"),
    ("A reverse derivative passes through this loop", "transforms.md", "`while_loop` has forward ones"),
    ("which shares memory with", "guide.md", "An array that is written may not otherwise overlap another"),
    ("passed the limit of 50,000", "limits.md", "Operations in one function, once its Python loops are rolled"),
]


class Refusal(Exception):
    """The program was refused, as the docs say that it is."""


def documented(error):
    """The docs' words for this refusal, if it is one."""
    if isinstance(error, fs.Error) and "Fix: " in str(error):
        return next((words for said, _, words in REFUSALS if said in str(error)), None)
