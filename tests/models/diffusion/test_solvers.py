"""Schedules and solvers, against the papers' own variance-preserving forms and a Gaussian, whose flow is known."""

import functools

import numpy as np
import pytest

import fusile as fs
from fusile.models import ddim, ddpm, ddpm_schedule, dpm_solver, dpm_solver_pp, karras_schedule
from tests.nn.layer_checks import KEY, normal

MEAN, SPREAD = 0.7, 0.5
SOLVERS = {
    "ddim": (ddim, 1),
    "dpm-1": (functools.partial(dpm_solver, order=1), 1),
    "dpm-2": (dpm_solver, 2),
    "dpm++1": (functools.partial(dpm_solver_pp, order=1), 1),
    "dpm++2m": (dpm_solver_pp, 2),
    "dpm++2s": (functools.partial(dpm_solver_pp, multistep=False), 2),
}


def gaussian(x, sigma):
    return MEAN + SPREAD**2 / (SPREAD**2 + sigma**2) * (x - MEAN)


def crooked(x, sigma):
    return np.tanh(x / (1 + sigma)) + 0.1 * np.sin(sigma)


def eagerly(solver, *args, **options):
    with fs.eager():
        return solver(*args, **options)


def test_the_schedules_are_the_papers():
    kept = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    np.testing.assert_allclose(1 / (1 + ddpm_schedule() ** 2), [*kept[::-1], 1], rtol=1e-12)
    levels = [(80 ** (1 / 7) + i / 17 * (0.002 ** (1 / 7) - 80 ** (1 / 7))) ** 7 for i in range(18)]
    np.testing.assert_allclose(karras_schedule(18), [*levels, 0], rtol=1e-12)
    np.testing.assert_allclose(karras_schedule(1), [80, 0])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ddpm_schedule(10, 0.2, 0.1), "`beta_start` must be at most"),
        (lambda: ddpm_schedule(10, 0.1, 1), "`beta_end` must be below 1"),
        (lambda: ddpm_schedule(5000, 0.1, 0.9), "overflows"),
        (lambda: ddpm_schedule(0), "`steps`"),
        (lambda: karras_schedule(10, 80, 0.002), "`sigma_min` must be below"),
        (lambda: karras_schedule(10, rho=0), "`rho`"),
        (lambda: ddim(gaussian, np.ones(2), [3, 1, 2, 0]), "`schedule` is out of order: its level at index 2"),
        (lambda: dpm_solver(gaussian, np.ones(2), [3, 1, 1]), "`schedule` is out of order"),
        (lambda: dpm_solver_pp(gaussian, np.ones(2), [3, np.nan]), "`schedule` must hold finite"),
        (lambda: ddim(gaussian, np.ones(2), [3, -1]), "`schedule` must hold finite"),
        (lambda: ddim(gaussian, np.ones(2), [3]), "`schedule` must be a row"),
        (lambda: ddim(gaussian, np.ones(2), [3, 0], eta=0.5), "no key"),
        (lambda: dpm_solver(gaussian, np.ones(2), [3, 0], order=3), "`order` must be 1 or 2"),
        (lambda: ddim(lambda x, sigma: x[:1], np.ones(2), [3, 0]), "`denoiser` must return"),
        (lambda: ddim(None, np.ones(2), [3, 0]), "`denoiser` is a NoneType"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(fs.Error, match=message):
        attempt()


def test_first_order_solvers_are_ddim():
    x, schedule = 80 * normal(5, 3), karras_schedule(12)
    expected = ddim(crooked, x, schedule)
    np.testing.assert_allclose(dpm_solver_pp(crooked, x, schedule, order=1), expected, rtol=1e-12)
    np.testing.assert_allclose(eagerly(dpm_solver, crooked, x, schedule, order=1), expected, rtol=1e-11)


@pytest.mark.parametrize("name", SOLVERS)
def test_each_solver_shows_its_order_on_a_gaussian(name):
    (solver, order), x = SOLVERS[name], 10 * normal(4)
    exact = MEAN + (x - MEAN) * np.hypot(SPREAD, 0.05) / np.hypot(SPREAD, 10)
    coarse, fine = (
        np.abs(eagerly(solver, gaussian, x, karras_schedule(steps + 1, 0.05, 10)[:-1]) - exact).max()
        for steps in (60, 120)
    )
    assert abs(np.log2(coarse / fine) - order) < 0.1


def test_ddpm_draws_from_the_papers_posterior():
    betas, start = np.linspace(0.01, 0.3, 8), normal(6)
    kept = np.cumprod(1 - betas)
    x = start
    for t, key in zip(range(7, -1, -1), fs.random.split(KEY, 8)):
        sigma, before = np.sqrt(1 / kept[t] - 1), kept[t - 1] if t else 1
        noise = (x / np.sqrt(kept[t]) - crooked(x / np.sqrt(kept[t]), sigma)) / sigma
        mean = (x - betas[t] / np.sqrt(1 - kept[t]) * noise) / np.sqrt(1 - betas[t])
        x = mean + np.sqrt(betas[t] * (1 - before) / (1 - kept[t])) * fs.random.normal(key, x.shape)
    ours = ddpm(crooked, start / np.sqrt(kept[-1]), ddpm_schedule(8, 0.01, 0.3), key=KEY)
    np.testing.assert_allclose(ours, x, rtol=1e-10)


def test_ddpm_keeps_a_gaussian_and_gains_an_order():
    # Its steps are affine, so the mean and the variance of 100,000 samples tell all. The bias is far above their noise.
    x = MEAN + np.hypot(SPREAD, 10) * normal(100_000)
    coarse, fine = (eagerly(ddpm, gaussian, x, karras_schedule(steps, 0.01, 10), key=KEY) for steps in (20, 40))
    assert abs(fine.mean() - MEAN) < 0.01
    assert 0.8 < np.log2((coarse.std() - SPREAD) / (fine.std() - SPREAD)) < 1.2


@pytest.mark.parametrize("name", ["dpm-2", "dpm++2m", "dpm++2s"])
def test_second_order_steps_are_the_papers(name):
    schedule, start = karras_schedule(7, 0.1, 20)[:-1], normal(5)
    lambdas = -np.log(schedule)

    def alpha(at):
        return 1 / np.sqrt(1 + np.exp(-2 * at))

    def sigma(at):
        return alpha(at) * np.exp(-at)

    def data(x, at):
        return crooked(x / alpha(at), np.exp(-at))

    def by_noise(x, s, t, u, at):
        return alpha(t) / alpha(s) * x - sigma(t) * np.expm1(t - s) * (u - alpha(at) * data(u, at)) / sigma(at)

    def by_data(x, s, t, estimate):
        return sigma(t) / sigma(s) * x - alpha(t) * np.expm1(s - t) * estimate

    x, last = start, None
    for s, t in zip(lambdas, lambdas[1:]):
        middle, now = (s + t) / 2, data(x, s)
        if name == "dpm-2":
            x = by_noise(x, s, t, by_noise(x, s, middle, x, s), middle)
        elif name == "dpm++2s":
            x = by_data(x, s, t, data(by_data(x, s, middle, now), middle))
        else:
            weight = 0 if last is None else (t - s) / (2 * last[0])
            x, last = by_data(x, s, t, (1 + weight) * now - weight * (last or (0, 0))[1]), (t - s, now)
    ours = eagerly(SOLVERS[name][0], crooked, start / alpha(lambdas[0]), schedule)
    np.testing.assert_allclose(ours * alpha(lambdas[-1]), x, rtol=1e-10)


@pytest.mark.parametrize(
    "name", [name if name == "dpm++2m" else pytest.param(name, marks=pytest.mark.slow) for name in SOLVERS]
)
def test_one_program_takes_any_batch_and_schedule(name):
    solver = SOLVERS[name][0]
    program = fs.jit(lambda x, schedule: solver(crooked, x, schedule)).compile(
        fs.Spec(("B", 3), "float32"), fs.Spec(("N",), "float64")
    )
    for batch, steps in ((4, 9), (1, 1), (0, 3)):
        x, schedule = 80 * normal(batch, 3, dtype=np.float32), karras_schedule(steps)
        ours = program(x, schedule)
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, eagerly(solver, crooked, x.astype(float), schedule), atol=1e-4)
    with pytest.raises(fs.Error, match="out of order"):
        program(x, schedule[::-1].copy())


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_solvers_differentiate_on_the_interpreter(name):
    def total(x):
        return SOLVERS[name][0](crooked, x, karras_schedule(4, 0.1, 3)).sum()

    x = normal(3)
    slopes = [(eagerly(total, x + step) - eagerly(total, x - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(fs.jit(fs.grad(total), target="triton-interpreter")(x), slopes, atol=1e-7)
