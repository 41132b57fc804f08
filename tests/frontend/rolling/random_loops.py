"""Random programs of long Python loops. They compute in integers, so any order of summing gives NumPy's very answer."""

import random

import numpy as np

from tests.oracle import define

LENGTH = 48

# `{i}` and `{j}` are counters from 0 to 35, `{a}`, `{b}` and `{c}` are vectors, and `{k}` is a small number.
_STATEMENTS = """
{a} = {b} * 3 + {c}
{a} += {b} ^ {k}
{a}[1:-1] = {b}[2:] - {b}[:-2] + {c}[1:-1]
{a}[1:] += {a}[:-1]
{a}[0] = {b}[-1] + {i}
{a}, {b} = {b}, {a}
u, v, w = v, w, u
u, v = v, v * 3 - u
{a} = {b}.copy()
{a} = np.roll({b}, {k}) + 1
{a} = {b} + {i} * {j}
{a} = {b} * (n + {i}) + 1
{a} = {b} + np.array([{i} * {i} % 7] * 48)
{a}[{i}] = {b}[{j} + 1] - {a}[{i} - 1]
{a}[{i} * 7 % 11] += {b}[47 - {j}]
{a}[{i} : {i} + 5] = {b}[{j} : {j} + 10 : 2] + s
{a}[{i} * {i} % 40 :][:4] -= {b}[{j} + 3 :: -1][:4]
{a}[: {i}] += {b}[{i} : 0 : -1]
{a}[{i} :] -= {b}[{i}] * {c}[{i} :]
{a}[: {i} + 1] = np.cumsum({b}[: {i} + 1])
{a}[: {i} + 2] = np.concatenate([{b}[: {i}], {c}[:2]])
{a}[: {i}] = np.sort({b}[: {i}])
{a} = {b} + m[{i}]
{a} = {b}[{c} % 48] + 1
m[{i}] = {a}
m[{i} % 3, 1:-1] += {a}[2:]
m[{i}, {j}] -= m[{i}, : {j}] @ m[: {j}, {j}]
m[{i} + 1 :, {i} + 1 :] -= np.outer(m[{i} + 1 :, {i}], m[{i}, {i} + 1 :])
m[:, {j}] ^= {a}
s = s * 3 + {a}[{i}]
s = s + {a}[{i} :].sum() - {b}[: {j} + 1].max()
s = {a}.sum()
kept.append({a}.copy())
kept.append({a} + s)
sums.append(s)
sums.append(n * {i})
{a} = {b} + kept[-1]
{a} = {b} - kept[-2]
{a} = {b} + kept[{i} % len(kept)]
""".strip().splitlines()
_CONDITIONS = ["{i} % 2", "{i} % 3 == 0", "{i} % 5 == 4", "{i} % 12 == 0", "{i} == 0", "{i} == 35", "{i} < 17"]
_OUTER = ["range(36)", "range(35, -1, -1)", "range(1, 36, 2)", "range(3, 30)"]
_INNER = ["range(2)", "range(20)", "range(i)", "range(i, 36)", "range(i % 4)"]
_ENDINGS = [
    "np.array(kept)",
    "np.stack(kept[::-1], axis=1)",
    "np.stack(kept, axis=-1)",
    "np.concatenate(kept[1:])",
    "sum(kept)",
    "kept[len(kept) // 2], kept[-1]",
    "kept[::9]",
]


def program(seed):
    """Its source, the function, and arguments for it."""
    rng = random.Random(seed)

    def filled(template, counters):
        names = dict(zip("abc", rng.choices("uvw", k=3))) | dict(zip("ij", rng.choices(counters, k=2)))
        return template.format(**names, k=rng.randint(1, 3))

    def block(counters, count):
        for _ in range(count):
            if (draw := rng.random()) < 0.15:
                yield f"if {filled(rng.choice(_CONDITIONS), counters)}:"
                yield from indented(block(counters, 1))
            elif draw < 0.25 and counters == "i":
                yield f"for j in {rng.choice(_INNER)}:"
                yield from indented(block("ij", rng.randint(1, 2)))
            else:
                yield filled(rng.choice(_STATEMENTS), counters)

    def indented(lines):
        return (f"    {line}" for line in lines)

    lines = ["s, kept, sums = u[0], [u + 1, v + 1], [v[0]]"]
    for _ in range(rng.randint(1, 2)):
        lines += [f"for i in {rng.choice(_OUTER)}:", *indented(block("i", rng.randint(2, 5)))]
    source = "\n".join([*lines, f"u + 0, v + 0, w + 0, s + 0, np.array(sums), {rng.choice(_ENDINGS)}"])
    draw = np.random.default_rng(seed).integers
    arguments = *(draw(-9, 9, LENGTH) for _ in "uvw"), draw(-9, 9, (LENGTH, LENGTH)), 5
    return source, define(source, "uvwmn"), arguments
