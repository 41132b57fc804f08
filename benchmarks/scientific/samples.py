"""Monte Carlo, clustering and the statistics of samples."""

import numpy as np


def k_means(points, centres, rounds):
    centres = centres.copy()
    for _ in range(rounds):
        distances = np.linalg.norm(points[:, None, :] - centres[None, :, :], axis=2)
        labels = np.argmin(distances, axis=1)
        for k in range(len(centres)):
            centres[k] = points[labels == k].mean(axis=0)
    return centres, np.bincount(labels, minlength=len(centres))


def gaussian_mixture(points, means, rounds):
    (count, width), components = points.shape, len(means)
    covariances = np.stack([np.cov(points.T)] * components)
    weights = np.full(components, 1 / components)
    for _ in range(rounds):
        apart = points[None] - means[:, None]
        mahalanobis = np.sum(apart @ np.linalg.inv(covariances) * apart, axis=2)
        scale = weights / np.sqrt((2 * np.pi) ** width * np.linalg.det(covariances))
        shares = scale[:, None] * np.exp(-mahalanobis / 2)
        shares /= shares.sum(axis=0)
        totals = shares.sum(axis=1)
        weights, means = totals / count, shares @ points / totals[:, None]
        apart = points[None] - means[:, None]
        covariances = np.einsum("kn,kni,knj->kij", shares, apart, apart) / totals[:, None, None]
    return weights, means, covariances


def barrier_option(shocks, spot, strike, barrier, rate, volatility):
    dt = 1 / shocks.shape[1]
    returns = (rate - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * shocks
    paths = spot * np.exp(np.cumsum(returns, axis=1))
    payoff = np.maximum(paths.mean(axis=1) - strike, 0) * np.exp(-rate)
    payoff[(paths > barrier).any(axis=1)] = 0
    return payoff.mean(), payoff.std(ddof=1) / np.sqrt(len(payoff)), payoff[payoff > 0].mean()


def ising(spins, chances, temperature):
    rows, columns = np.indices(spins.shape)
    magnetisation = np.empty(len(chances))
    for sweep, chance in enumerate(chances):
        for colour in (0, 1):
            field = sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
            flips = (chance < np.exp(-2 * spins * field / temperature)) & ((rows + columns) % 2 == colour)
            spins[flips] *= -1
        magnetisation[sweep] = spins.mean()
    return magnetisation


def bootstrap(sample, draws):
    """Intervals for the mean and the spread, after the outliers are clipped."""
    centre = np.median(sample)
    spread = 1.4826 * np.median(np.abs(sample - centre))
    resampled = np.clip(sample, centre - 3 * spread, centre + 3 * spread)[draws]
    means, deviations = resampled.mean(axis=1), resampled.std(axis=1, ddof=1)
    counts, edges = np.histogram(means, bins=32)
    return np.quantile(means, [0.025, 0.975]), np.percentile(deviations, [2.5, 50, 97.5]), counts, edges
