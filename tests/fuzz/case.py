"""A program with its arguments, and the comparison of what each back end makes of it with NumPy."""

import dataclasses
import re
import textwrap
import traceback

import numpy as np

import fusile as fs
from tests.fuzz.arguments import Array, build
from tests.fuzz.reference import Mismatch, Reference, quietly, require_same
from tests.fuzz.refusals import Refusal, documented
from tests.fuzz.rules import Unfit, widened
from tests.oracle import EXCEPTIONS, Outcome, define

_STEP = 2.0**-20
"""Of the finite differences. The operands are near 1, and in float64."""


@dataclasses.dataclass(frozen=True)
class Case:
    """`source` is statements, and `results` the variables that are returned. Each call gives the arguments by name.

    | `transform` | The calls are |
    | none | Made in turn, on one jitted function |
    | `dynamic` | Likewise, with a symbol for each size that varies |
    | `vmap`, `scan` | The members of one batch, or the rows of one scan |
    | `jvp`, `vjp` | One point, at which the derivative is compared with finite differences |
    """

    source: str
    results: list
    calls: list
    transform: str = ""

    def __post_init__(self):
        object.__setattr__(self, "source", textwrap.dedent(self.source).strip())

    def check(self, *targets):
        """Raises `Mismatch`, `Refusal` if that is documented, or `Unfit` if the program has no one right answer."""
        kind = {"vmap": _Batch, "scan": _Batch, "jvp": _Derivative, "vjp": _Derivative}.get(self.transform, _Calls)
        with quietly():
            comparison = kind(self)
            for target in targets:
                try:
                    comparison.check(target)
                except Mismatch as mismatch:
                    mismatch.target = target
                    raise

    def script(self, *targets):
        """A test that checks this case."""
        calls = ", ".join(f"dict({', '.join(f'{name}={x!r}' for name, x in call.items())})" for call in self.calls)
        transform = f", {self.transform!r}" if self.transform else ""
        return (
            "import numpy as np\nfrom numpy import inf, nan\n\n"
            "from tests.fuzz.arguments import Array\nfrom tests.fuzz.case import Case\n\n\n"
            f'def test_case():\n    source = """\n{textwrap.indent(self.source, " " * 8)}\n    """\n'
            f"    calls = [{calls}]\n"
            f"    Case(source, {self.results}, calls{transform}).check({str(list(targets))[1:-1]})\n"
        )


class _Comparison:
    is_smooth = False

    def __init__(self, case):
        self.case, self.names = case, list(case.calls[0])
        reference = Reference(is_smooth=self.is_smooth)
        self.unwitnessed = [self.run_plainly(reference, build(call)) for call in case.calls]
        self.witnessed = sorted(reference.inexact)
        lines = []
        for line in case.source.splitlines():
            name = line.partition(" = ")[0]
            lines += [line, f"{name}_ = {name}.copy()"] if name in self.witnessed else [line]
        returned = f"[{', '.join(case.results)}], [{', '.join(f'{name}_' for name in self.witnessed)}]"
        self.function = define("\n".join([*lines, returned]), self.names)

    def run_plainly(self, reference, arguments):
        try:
            variables = reference.run(self.case.source, arguments)
        except EXCEPTIONS as error:
            return Outcome(None, arguments, error)
        if not variables.keys() >= set(self.case.results):
            raise Unfit
        self.has_empty = not all(map(np.size, variables.values()))  # Such an array has no order to hand on.
        return Outcome([variables[name] for name in self.case.results], arguments)

    def follow(self, arguments, results, witnesses):
        """Check the results of one call, and return what NumPy made of it."""
        expected = self.run_plainly(Reference(dict(zip(self.witnessed, witnesses))), arguments)
        if expected.error:
            raise Mismatch("no error", f"NumPy raises {expected.error!r}")
        for name, ours, theirs in zip(self.case.results, results, expected.result):
            require_same(ours, theirs, name)
        return expected

    @staticmethod
    def attempt(jitted, arguments, expected_error=None):
        """The results, or None if the call raised as NumPy does."""
        try:
            return jitted(*arguments)
        except Exception as error:
            is_pythons = traceback.extract_tb(error.__traceback__)[-1].filename.startswith("<case")
            if expected_error and (isinstance(error, fs.Error) or is_pythons):
                if isinstance(error, next(kind for kind in EXCEPTIONS if isinstance(expected_error, kind))):
                    return None
            if reason := documented(error):
                raise Refusal(reason) from error
            cause = re.sub(r"\d+", "", getattr(error, "cause", ""))[:24]
            numpy = f"NumPy raises {expected_error!r}" if expected_error else "NumPy does not raise"
            kind = f"{type(error).__name__} ({cause})" if not expected_error else "another error"
            raise Mismatch(kind, f"{getattr(error, 'cause', None) or traceback.format_exc(-4)}\n{numpy}") from error


class _Calls(_Comparison):
    def check(self, target):
        jitted = fs.jit(self.function, target=target, dynamic=self._symbols())
        for call, plain in zip(self.case.calls, self.unwitnessed):
            arguments = build(call)
            if (returned := self.attempt(jitted, arguments.values(), plain.error)) is None:
                continue
            expected, actual = self.follow(build(call), *returned), Outcome(returned[0], arguments)
            for name in self.names:
                require_same(arguments[name], expected.arguments[name], name)
            # A reshape that is a view only at some sizes is returned as a copy.
            if len(self.case.calls) == 1 and not self.case.transform:
                if actual.aliases() != expected.aliases():
                    raise Mismatch("shared memory", f"{actual.aliases()}, not {expected.aliases()}")
                if not self.has_empty and actual.layouts() != expected.layouts():
                    raise Mismatch("memory order", f"{actual.layouts()}, not {expected.layouts()}")

    def _symbols(self):
        if self.case.transform != "dynamic":
            return None
        symbols = {}
        for name, x in self.case.calls[0].items():
            axes = zip(*(call[name].values.shape for call in self.case.calls)) if isinstance(x, Array) else ()
            for axis, sizes in enumerate(axes):
                if len(set(sizes)) > 1 or len(sizes) == 1:
                    symbols.setdefault(name, {})[axis] = "N" + "_".join(map(str, sizes))
        return symbols


class _Batch(_Comparison):
    """An argument that is the same in all calls is shared."""

    def check(self, target):
        function, calls = self.function, self.case.calls
        mapped = [any(_bits(call[name]) != _bits(calls[0][name]) for call in calls) for name in self.names]
        if not any(mapped) or any(plain.error for plain in self.unwitnessed):
            raise Unfit

        def batched(*arguments):
            return fs.vmap(function, tuple(0 if is_mapped else None for is_mapped in mapped))(*arguments)

        def scanned(*arguments):
            def body(count, rows):
                own = [x.copy("K") if isinstance(x, np.ndarray) else x for x in arguments]
                return count + 1, function(*(x if row is None else row for row, x in zip(rows, own)))

            return fs.scan(body, 0, [x if is_mapped else None for x, is_mapped in zip(arguments, mapped)])[1]

        members = [build(call) for call in calls]
        arguments = [
            Array(np.stack([member[name] for member in members])).build() if is_mapped else members[0][name]
            for name, is_mapped in zip(self.names, mapped)
        ]
        returned = self.attempt(fs.jit(batched if self.case.transform == "vmap" else scanned, target=target), arguments)
        for number, (call, plain) in enumerate(zip(calls, self.unwitnessed)):
            results, witnesses = ([x[number] for x in part] for part in returned)
            results = [np.asarray(x) if isinstance(y, np.ndarray) else x for x, y in zip(results, plain.result)]
            self.follow(build(call), results, witnesses)
        for name, x, is_mapped in zip(self.names, arguments, mapped):
            require_same(
                x, np.stack([build(call)[name] for call in calls]) if is_mapped else build(calls[0])[name], name
            )


class _Derivative(_Comparison):
    """Along a random direction. Elements at a kink or a jump have no slope to compare."""

    is_smooth = True

    def __init__(self, case):
        super().__init__(case)
        rng, (plain,), point = np.random.default_rng(0), self.unwitnessed, build(case.calls[0])
        self.varied = [name for name, x in point.items() if getattr(x, "dtype", None) == np.float64]
        if plain.error or not self.varied or any(x.dtype != np.float64 for x in plain.result) or not plain.result:
            raise Unfit
        self.tangents = [np.asarray(rng.uniform(-1, 1, point[name].shape)) for name in self.varied]
        self.slopes, self.slacks, self.cotangents = [], [], []
        for far_back, back, here, on, far_on in zip(*(self._moved(k * _STEP) for k in range(-2, 3))):
            slope, far_slope = (on - back) / (2 * _STEP), (far_on - far_back) / (4 * _STEP)
            bend = (abs(on - 2 * here + back) + abs(far_on - 2 * here + far_back)) / _STEP
            is_smooth = bend < 1e-3 * (1 + abs(slope))
            noise = 1e-6 * (1 + abs(here).max(initial=0) + abs(slope).max(initial=0, where=is_smooth))
            self.slopes.append(np.where(is_smooth, slope, 0))
            self.slacks.append(np.where(is_smooth, bend + abs(slope - far_slope) + noise, np.inf))
            self.cotangents.append(np.where(is_smooth, rng.uniform(-1, 1, here.shape), 0))

    def _moved(self, distance):
        point = build(self.case.calls[0])
        for name, tangent in zip(self.varied, self.tangents):
            point[name] += distance * tangent
        if (outcome := self.run_plainly(Reference(), point)).error:
            raise Unfit
        return map(widened, outcome.result)

    def check(self, target):
        function, varied, is_forward = self.function, self.varied, self.case.transform == "jvp"

        def differentiated(arguments, tangents, cotangents):
            def partial(*primals):
                given = {name: x.copy("K") if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
                return function(*(given | dict(zip(varied, primals))).values())

            primals = [arguments[name] for name in varied]
            if is_forward:
                return fs.jvp(partial, primals, tangents, has_aux=True)
            results, pullback, witnesses = fs.vjp(partial, *primals, has_aux=True)
            return results, pullback(cotangents), witnesses

        arguments = build(self.case.calls[0]), self.tangents, self.cotangents
        results, slopes, witnesses = self.attempt(fs.jit(differentiated, target=target), arguments)
        self.follow(build(self.case.calls[0]), results, witnesses)
        if not all(np.allclose(x, y, 1e-9, 1e-9) for x, y in zip(results, self.unwitnessed[0].result)):
            raise Unfit  # A rounding has turned a comparison, so the differences are of another branch.
        if is_forward:
            for name, slope, expected, slack in zip(self.case.results, slopes, self.slopes, self.slacks):
                require_same(np.asarray(slope), expected, f"the tangent of {name}", slack)
        else:
            # The cotangents' signs are random, so the errors add up as in a random walk.
            slack = sum(6 * np.linalg.norm(x[np.isfinite(x)]) for x in self.slacks)
            require_same(_dot(slopes, self.tangents), _dot(self.cotangents, self.slopes), "the gradient's slope", slack)


def _bits(argument):
    return argument.values.tobytes() if isinstance(argument, Array) else repr(argument)


def _dot(xs, ys):
    return np.float64(sum(np.vdot(x, y) for x, y in zip(xs, ys)))
