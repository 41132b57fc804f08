"""What the earlier traces of one function saw, which decides what the next one leaves to run time."""

from __future__ import annotations

from collections.abc import Hashable


class History:
    def __init__(self, generalizes: bool = True) -> None:
        self.generalizes = generalizes
        self.merges = False
        """Whether two names for one array or container get one stand-in, as they must if the function changes it."""
        self.reads_numpy_scalars = False
        """Whether a NumPy scalar that looks like a setting may be specialised on, as a Python number may."""
        self.needs_views = False
        """Whether a reshape must be a view wherever a size happens to allow it, as a batch of 1 does."""
        self.fixed: set[Hashable] = set()
        """What stays constant however often it changes, because the function needs its value."""
        self._seen: dict[Hashable, list[object]] = {}

    def varies(self, subject: Hashable, value: object, times: int) -> bool:
        """Note that `subject` has `value` in this trace. True once it has had `times` different values."""
        seen = self._seen.setdefault(subject, [])
        if len(seen) < times and value not in seen:
            seen.append(value)
        return len(seen) >= times and self.generalizes and subject not in self.fixed
