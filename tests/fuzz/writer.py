"""Growing a program one statement at a time while NumPy runs it, so that each statement fits the arrays before it."""

import contextlib
import itertools
import random
import resource
from pathlib import Path

import numpy as np

from tests.fuzz import arguments
from tests.fuzz.arguments import DTYPES, Array
from tests.fuzz.case import Case
from tests.fuzz.holes import Holes
from tests.fuzz.reference import VARIABLE, Reference, quietly
from tests.fuzz.rules import Unfit, is_inexact
from tests.fuzz.vocabulary import FORMS, WEIGHTS
from tests.oracle import EXCEPTIONS, clone

_MOST_ELEMENTS, _MOST_BYTES = 150_000, 300 << 20
_ATTEMPTS = 6
"""At filling a form, so that one which fits few arrays is not much rarer than the others."""
_TRANSFORMS = {"": 60, "again": 3, "dynamic": 11, "vmap": 9, "scan": 3, "jvp": 4, "vjp": 6}


class Raised(Unfit):
    """NumPy rejects a statement."""


class Writer:
    """It keeps the variables of each call. `is_smooth` keeps to what has a derivative that can be measured."""

    def __init__(self, rng, calls, is_smooth=False, numbers=None, depth=0):
        self.rng, self.calls, self.is_smooth, self.depth = rng, calls, is_smooth, depth
        self.lines, self.body = [], None
        self._numbers, self._parameters = numbers or itertools.count(), {}

    @property
    def variables(self):
        return self.calls[0]

    def arrays(self):
        return {name: x for name, x in self.variables.items() if isinstance(x, np.ndarray | np.generic)}

    def new_name(self, letter):
        return f"{letter}{next(self._numbers)}"

    def parameter(self, letter, value):
        self._parameters[name := self.new_name(letter)] = value
        return name

    def grow(self, count):
        for _ in range(count * 4):
            (form,) = self.rng.choices(FORMS, WEIGHTS)
            count -= (form.kind != "block" or self.depth < 2) and self.write(form)
            if not count:
                break

    def write(self, form, attempts=_ATTEMPTS, to_raise=False):
        """Try to add a statement of this form, or with `to_raise` a last one that NumPy rejects."""
        calls, length = self.calls, len(self.lines)
        for _ in range(attempts):
            holes, line = Holes(self), None
            try:
                if form.kind == "block":
                    self._write_block(form, holes)
                elif form.kind == "write":
                    self._run(line := _ruled(holes.fill(form.template), form.rules), writes=True)
                else:
                    line = _ruled(f"{self.new_name('v')} = {(text := holes.fill(form.template))}", form.rules)
                    self.assign(text, form.rules, is_loose=form.kind == "loose")
                if not to_raise:
                    return True
            except Raised as raised:
                if to_raise and line and self._is_only_mistake(line, raised.__cause__):
                    self.lines.append(line)
                    return True
            except Unfit:
                pass
            self.calls, self.lines = calls, self.lines[:length]
        return False

    def _is_only_mistake(self, line, error):
        """Of two mistakes in a statement, either may be reported. Dtypes, flags and numbers are put right, to see."""
        if isinstance(error, AttributeError):  # A traced scalar has the few methods that only arrays have in NumPy.
            return False
        for variables in self.calls:
            for dtype in (np.int64, np.float64):
                plain = {
                    name: x.astype(dtype if x.dtype.kind not in "bi" or f"({name}" in line else x.dtype)
                    if name in self.arrays()
                    else 0
                    for name, x in variables.items()
                }
                try:
                    Reference().run(line.partition("  # ")[0], plain)
                except (Unfit, *EXCEPTIONS) as other:
                    if type(other) is not type(error) and not (dtype is np.float64 and isinstance(other, TypeError)):
                        return False
        return True

    def assign(self, text, rules="", is_loose=False):
        name, calls = self.new_name("v"), self.calls
        self._run(_ruled(f"{name} = {text}", rules))
        if not all(self._is_usable(variables[name]) for variables in self.calls):
            raise Unfit
        if is_loose and not all(variables[name].flags.c_contiguous for variables in self.calls):
            self.calls, self.lines = calls, self.lines[:-1]
            return self.assign(f"({text}).copy()", rules)
        return name

    def _run(self, source, writes=False):
        reference = Reference(is_smooth=self.is_smooth)
        try:
            calls = [reference.run(source, clone(variables) if writes else variables) for variables in self.calls]
        except EXCEPTIONS as error:
            raise Raised from error
        except MemoryError as error:
            raise Unfit from error
        if self.depth and reference.inexact:
            raise Unfit
        if writes and self.is_smooth and not all(map(self._is_usable, (calls[0][name] for name in self.arrays()))):
            raise Unfit
        self.calls = calls
        self.lines += source.splitlines()

    def _is_usable(self, x):
        if not isinstance(x, np.ndarray | np.generic) or x.size > _MOST_ELEMENTS or x.ndim > 5:
            return False
        if self.is_smooth and is_inexact(x):
            return x.real.dtype == np.float64 and bool(np.all((x == 0) | ((abs(x) > 1e-7) & (abs(x) < 1e3))))
        return x.dtype.name in map(str, DTYPES)

    def _write_block(self, form, holes):
        head, rest = form.template.split("; BODY; ")
        tail, result = rest.split("; END; ")
        self._parameters = {}
        head, result = holes.fill(head).split("; "), holes.fill(result)
        # Only Python's own loop may write to what is outside it.
        outer = clone(self.variables)
        for x in outer.values() if head[0].startswith("def") else ():
            if isinstance(x, np.ndarray):
                x.flags.writeable = False
        self.body = Writer(self.rng, [outer | self._parameters], self.is_smooth, self._numbers, self.depth + 1)
        self.body.grow(self.rng.randint(1, 3))
        tail = holes.fill(tail)
        opening = 1 + [line.endswith(":") for line in head].index(True)
        inside = [f"    {line}" for line in (*head[opening:], *self.body.lines, tail)]
        name, known = self.new_name("v"), set(self.variables)
        self._run("\n".join([*head[:opening], *inside, f"{name} = np.array({result}, order='C')"]), writes=True)
        self.calls = [{key: x for key, x in call.items() if key in known or key == name} for call in self.calls]
        if not all(self._is_usable(variables[name]) for variables in self.calls):
            raise Unfit


@contextlib.contextmanager
def _little_memory():
    """A statement that squares a long axis must fail before it fills the machine. Its result is too large anyway."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError, ValueError):  # Only Linux says how much is in use.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + _MOST_BYTES, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _ruled(line, rules):
    return f"{line}  # {rules}" if rules else line


def random_calls(rng, transform, allows_large=True):
    is_smooth, is_batch = transform in ("jvp", "vjp"), transform in ("vmap", "scan")
    shape = arguments.random_shape(rng, allows_large and not is_smooth)
    shapes = [shape, *(arguments.related_shape(rng, shape) for _ in range(rng.choice([0, 1, 1, 2])))]
    usual_dtype, usual_kind = arguments.random_dtype(rng), arguments.random_kind(rng)
    calls = [{} for _ in range(rng.choice([2, 2, 3]) if is_batch or transform in ("again", "dynamic") else 1)]
    resized = [
        {size: size if is_batch or not n else _other_size(rng, size) for size in shape} for n in range(len(calls))
    ]
    for number, shape in enumerate(shapes):
        dtype = usual_dtype if rng.random() < 0.6 else arguments.random_dtype(rng)
        kind = usual_kind if rng.random() < 0.8 else arguments.random_kind(rng)
        layout = arguments.random_layout(rng, len(shape), dtype)
        if is_smooth:
            dtype, kind, layout = np.dtype(np.float64), "fine", {}
        is_shared = is_batch and number and (rng.random() < 0.4 or not shape)
        for call, sizes in zip(calls, resized):
            values = arguments.random_values(rng, tuple(sizes.get(size, size) for size in shape), dtype, kind)
            call[f"a{number}"] = Array(values, **({} if is_batch else layout))
            if is_shared:
                call[f"a{number}"] = calls[0][f"a{number}"]
    if not transform and rng.random() < 0.05:
        calls[0][f"a{len(shapes)}"] = rng.choice(["a0", "a0[::-1]", "a0.T", "a0[1:]"])
    if rng.random() < 0.3:
        kind = rng.choice([float, float, int, int, bool])
        for call in calls:
            call["s0"] = calls[0]["s0"] if is_batch and "s0" in calls[0] else arguments.random_number(rng, kind)
    return calls


def _other_size(rng, size):
    return rng.choice([size, size, size + 1, size + 3, max(size - 1, 0), size // 2 + 1, 2, 1, 0])


def random_case(seed):
    rng = random.Random(seed)
    (transform,) = rng.choices(list(_TRANSFORMS), list(_TRANSFORMS.values()))
    is_smooth = transform in ("jvp", "vjp")
    with quietly(), _little_memory():
        calls = random_calls(rng, transform)
        writer = Writer(rng, [arguments.build(call) for call in calls], is_smooth)
        writer.grow(rng.randint(1, 3) if transform else rng.randint(2, 4))
        used = set(VARIABLE.findall("\n".join(line.split(" = ", 1)[-1] for line in writer.lines)))
        results = [
            name
            for name, x in writer.arrays().items()
            if (name[0] == "v" and name not in used or rng.random() < 0.15) and (not is_smooth or x.dtype == np.float64)
        ]
        if transform in ("", "again", "dynamic") and rng.random() < 0.08:
            any(writer.write(form, 2, to_raise=True) for form in rng.choices(FORMS, WEIGHTS, k=6))
    return Case("\n".join(writer.lines), results or ["a0"], calls, transform.replace("again", ""))
