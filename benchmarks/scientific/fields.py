"""Partial differential equations, stepped in time."""

import numpy as np


def heat(u, diffusivity, dx, steps):
    dt = 0.2 * dx**2 / diffusivity
    for _ in range(steps):
        laplacian = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]) / dx**2
        u[1:-1, 1:-1] += diffusivity * dt * laplacian
        u[0, :] = 100.0
        u[-1, :] = u[-2, :]  # Insulated.
    return u


def driven_string(speed, dx, dt, steps):
    courant = (speed * dt / dx) ** 2
    before, now, after = np.zeros_like(speed), np.zeros_like(speed), np.zeros_like(speed)
    probe = np.empty(steps)
    for n in range(steps):
        after[1:-1] = 2 * now[1:-1] - before[1:-1] + courant[1:-1] * (now[2:] - 2 * now[1:-1] + now[:-2])
        after[0] = np.sin(40 * np.pi * n * dt)
        after[-1] = 0.0
        probe[n] = after[len(after) // 50]
        before, now, after = now, after, before
    return now, probe


def _central(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h), (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def _neighbours(f):
    return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]


def lid_cavity(u, v, p, viscosity, dt, steps, sweeps=20):
    h = 1 / (u.shape[0] - 1)
    for _ in range(steps):
        (ux, uy), (vx, vy) = _central(u, h), _central(v, h)
        source = (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2
        for _ in range(sweeps):
            p[1:-1, 1:-1] = (_neighbours(p) - h**2 * source) / 4
            p[:, 0], p[:, -1] = p[:, 1], p[:, -2]
            p[0, :] = p[1, :]
            p[-1, :] = 0
        px, py = _central(p, h)
        un, vn = u.copy(), v.copy()
        uc, vc = un[1:-1, 1:-1], vn[1:-1, 1:-1]
        u[1:-1, 1:-1] = uc + dt * (viscosity * (_neighbours(un) - 4 * uc) / h**2 - uc * ux - vc * uy - px)
        v[1:-1, 1:-1] = vc + dt * (viscosity * (_neighbours(vn) - 4 * vc) / h**2 - uc * vx - vc * vy - py)
        u[-1, :] = 1.0
    return u, v, p


def gray_scott(a, b, feed, kill, steps):
    def laplacian(f):
        return np.roll(f, 1, 0) + np.roll(f, -1, 0) + np.roll(f, 1, 1) + np.roll(f, -1, 1) - 4 * f

    for _ in range(steps):
        reaction = a * b * b
        a += 0.16 * laplacian(a) - reaction + feed * (1 - a)
        b += 0.08 * laplacian(b) + reaction - (feed + kill) * b
    return a, b


_LATTICE = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
_WEIGHTS = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1]) / 36
_OPPOSITE = [0, 3, 4, 1, 2, 7, 8, 5, 6]


def lattice_boltzmann(f, solid, tau, steps):
    cx, cy = np.array(_LATTICE).T
    for _ in range(steps):
        for i, (x, y) in enumerate(_LATTICE):
            f[i] = np.roll(f[i], (y, x), axis=(0, 1))
        bounced = f[:, solid][_OPPOSITE]
        rho = f.sum(axis=0)
        ux = (f * cx[:, None, None]).sum(axis=0) / rho
        uy = (f * cy[:, None, None]).sum(axis=0) / rho
        for i, (x, y) in enumerate(_LATTICE):
            along = x * ux + y * uy
            equilibrium = _WEIGHTS[i] * rho * (1 + 3 * along + 4.5 * along**2 - 1.5 * (ux**2 + uy**2))
            f[i] += (equilibrium - f[i]) / tau
        f[:, solid] = bounced
    return np.gradient(uy, axis=1) - np.gradient(ux, axis=0)


def split_step(psi, length, dt, steps):
    """The Gross-Pitaevskii equation in a harmonic trap."""
    n = psi.shape[0]
    x = np.linspace(-length / 2, length / 2, n, endpoint=False)
    k = 2 * np.pi * np.fft.fftfreq(n, d=length / n)
    xx, yy = np.meshgrid(x, x)
    trap = 0.5 * (xx**2 + yy**2)
    drift = np.exp(-0.5j * dt * (k[:, None] ** 2 + k**2))
    for _ in range(steps):
        psi = psi * np.exp(-1j * dt * (trap + np.abs(psi) ** 2))
        psi = np.fft.ifft2(drift * np.fft.fft2(psi))
    return psi, np.sum(np.conj(psi) * trap * psi).real
