"""A tour of fusile: plain NumPy functions, what the compiler makes of them, and their times beside NumPy."""

import numpy as np

import fusile as fs


@fs.jit
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@fs.jit
def classify(x, w1, b1, w2):
    hidden = np.maximum(x @ w1 + b1, 0)
    return softmax(hidden @ w2)


@fs.jit
def diffuse(u, rate):
    """One step of the heat equation, in place."""
    u[1:-1, 1:-1] += rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


def heading(text):
    print(f"\n=== {text}\n")


def excerpt(text, count=8, width=116):
    """The middle of a stage, which is where its arithmetic is."""
    lines = [line.partition(" loc(")[0].expandtabs(2) for line in text.splitlines()]
    start = max(0, (len(lines) - count) // 2)
    return "\n".join(line if len(line) <= width else f"{line[: width - 3]}..." for line in lines[start : start + count])


def main():
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((4096, 1024), np.float32)
    layers = [rng.standard_normal(shape, np.float32) / 8 for shape in [(512, 784), (784, 512), (512,), (512, 10)]]
    plate = rng.random((1500, 1500))

    for name, text in softmax.compile(scores).stages.items():
        heading(f"softmax: the stage {name!r}, from the middle of {len(text.splitlines()):,} lines")
        print(excerpt(text))

    heading("classify: what fused, what did not, and why")
    print(classify.compile(*layers).explain())

    for function, arguments in [(softmax, [scores]), (classify, layers), (diffuse, [plate, 0.2])]:
        heading(f"{function.__name__} beside NumPy")
        comparison = fs.check(function, *arguments)
        if not comparison:
            raise SystemExit(comparison)
        print(comparison)
        print(fs.benchmark(function, *arguments))


if __name__ == "__main__":
    main()
