"""Fit a predator-prey model to noisy counts, by gradient descent through its Runge-Kutta integration."""

import numpy as np

import fusile as fs

NAMES = ["birth of prey", "predation", "death of predators", "conversion", "prey at first", "predators at first"]
TRUE = np.array([1.1, 0.4, 0.8, 0.2, 6.0, 1.5])
STEPS, STEP, NOISE = 200, 0.05, 0.1


def slope(rates, counts):
    """The Lotka-Volterra equations."""
    (birth, predation, death, conversion), (prey, predators) = rates, counts
    return np.stack([prey * (birth - predation * predators), predators * (conversion * prey - death)])


@fs.jit
def simulate(parameters):
    """Both populations after each step, of shape (STEPS, 2)."""
    rates, first = parameters[:4], parameters[4:]

    def advance(counts, _):
        k1 = slope(rates, counts)
        k2 = slope(rates, counts + STEP / 2 * k1)
        k3 = slope(rates, counts + STEP / 2 * k2)
        k4 = slope(rates, counts + STEP * k3)
        counts = counts + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return counts, counts

    return fs.scan(advance, first, length=STEPS)[1]


def misfit(logarithms, observed):
    """Fitting the parameters' logarithms keeps them positive."""
    return np.mean(np.log(simulate(np.exp(logarithms)) / observed) ** 2)


@fs.jit
def fit(guess, observed, turns=1500, rate=0.03):
    """Adam, with a rate that falls to zero. The whole descent is one native call."""

    def descend(turn, state):
        logarithms, mean, square = state
        gradient = fs.grad(misfit)(logarithms, observed)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        return logarithms - rate * (1 - turn / turns) * mean / np.sqrt(square + 1e-12), mean, square

    return np.exp(fs.fori_loop(0, turns, descend, (np.log(guess), np.zeros(6), np.zeros(6)))[0])


def main():
    observed = simulate(TRUE) * np.exp(np.random.default_rng(0).normal(0, NOISE, (STEPS, 2)))
    guess = np.array([0.8, 0.3, 1.0, 0.3, *observed[0]])
    fitted = fit(guess, observed)
    print(f"{'':20}{'guess':>8}{'true':>8}{'fitted':>8}")
    for name, *values in zip(NAMES, guess, TRUE, fitted):
        print(f"{name:20}" + "".join(f"{value:8.3f}" for value in values))


if __name__ == "__main__":
    main()
