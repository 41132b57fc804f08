"""Bodies, orbits and meshes."""

import numpy as np


def _gravity(position, mass, softening):
    apart = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    cubed = (np.sum(apart**2, axis=-1) + softening**2) ** -1.5
    return np.sum(apart * (cubed * mass)[..., np.newaxis], axis=1)


def n_body(position, velocity, mass, dt, steps):
    energy = []
    acceleration = _gravity(position, mass, 0.1)
    for _ in range(steps):
        velocity += 0.5 * dt * acceleration
        position += dt * velocity
        acceleration = _gravity(position, mass, 0.1)
        velocity += 0.5 * dt * acceleration
        energy.append(0.5 * np.sum(mass[:, None] * velocity**2))
    return np.array(energy), np.sum(mass[:, None] * np.cross(position, velocity), axis=0)


def lennard_jones(position, box, cutoff):
    """Each pair once, with the minimum image."""
    force, energy = np.zeros_like(position), 0.0
    for i in range(len(position) - 1):
        apart = position[i + 1 :] - position[i]
        apart -= box * np.round(apart / box)
        squared = np.sum(apart * apart, axis=1)
        sixth = np.where(squared < cutoff**2, 1 / squared**3, 0.0)
        energy += 4 * np.sum(sixth * (sixth - 1))
        pull = (24 * sixth * (2 * sixth - 1) / squared)[:, None] * apart
        force[i + 1 :] += pull
        force[i] -= pull.sum(axis=0)
    return force, energy


def _lorenz(state, sigma=10.0, rho=14.0, beta=8 / 3):
    x, y, z = state
    return np.array([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])


def runge_kutta(start, dt, steps):
    path = np.zeros((steps + 1, 3))
    path[0] = start
    for i in range(steps):
        k1 = _lorenz(path[i])
        k2 = _lorenz(path[i] + dt / 2 * k1)
        k3 = _lorenz(path[i] + dt / 2 * k2)
        k4 = _lorenz(path[i] + dt * k3)
        path[i + 1] = path[i] + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return path


def particle_in_cell(x, v, cells, dt, steps):
    """Electrons in a periodic box of length 2 pi."""
    dx = 2 * np.pi / cells
    k = np.arange(cells // 2 + 1, dtype=float)
    k[0] = np.inf
    for _ in range(steps):
        left = np.floor(x / dx).astype(int)
        share = x / dx - left
        left, right = left % cells, (left + 1) % cells
        density = np.bincount(left, 1 - share, minlength=cells) + np.bincount(right, share, minlength=cells)
        field = np.fft.irfft(1j * np.fft.rfft(density * cells / x.size) / k, cells)
        v -= dt * (field[left] * (1 - share) + field[right] * share)
        x[:] = np.mod(x + dt * v, 2 * np.pi)
    return field


def vertex_normals(vertices, faces):
    a, b, c = (vertices[faces[:, corner]] for corner in range(3))
    face_normals = np.cross(b - a, c - a)
    normals = np.zeros_like(vertices)
    for corner in range(3):
        np.add.at(normals, faces[:, corner], face_normals)
    lengths = np.linalg.norm(normals, axis=1)
    used = lengths > 0
    normals[used] /= lengths[used, None]
    return normals, np.linalg.norm(face_normals, axis=1).sum() / 2
