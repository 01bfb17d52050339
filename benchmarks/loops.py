"""Four of the everyday programs, as parallel Numba loops written by hand."""

import numba
import numpy as np
from numba import prange

compiled = numba.njit(parallel=True, fastmath=True)


@compiled
def gravity(position, mass, softening):
    x, y, z = position[:, 0].copy(), position[:, 1].copy(), position[:, 2].copy()
    pull = np.empty_like(position)
    for i in prange(len(mass)):
        ax = ay = az = 0.0
        for j in range(len(mass)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            r2 = dx * dx + dy * dy + dz * dz + softening * softening
            weight = mass[j] / (r2 * np.sqrt(r2))
            ax, ay, az = ax + weight * dx, ay + weight * dy, az + weight * dz
        pull[i, 0], pull[i, 1], pull[i, 2] = ax, ay, az
    return pull


@compiled
def diffusion(u, rate, steps):
    u, new = u.copy(), u.copy()
    for _ in range(steps):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    around = u[i + 1, j, k] + u[i - 1, j, k] + u[i, j + 1, k] + u[i, j - 1, k]
                    around += u[i, j, k + 1] + u[i, j, k - 1]
                    new[i, j, k] = u[i, j, k] + rate * (around - 6 * u[i, j, k])
        u, new = new, u
    return u


@compiled
def lennard_jones(position, first, second, box, cutoff):
    parts = numba.get_num_threads()
    forces, energy = np.zeros((parts, len(position), 3)), 0.0
    for part in prange(parts):
        force = forces[part]
        for pair in range(part * len(first) // parts, (part + 1) * len(first) // parts):
            i, j = first[pair], second[pair]
            dx, dy = position[i, 0] - position[j, 0], position[i, 1] - position[j, 1]
            dz = position[i, 2] - position[j, 2]
            dx, dy = dx - box * np.rint(dx / box), dy - box * np.rint(dy / box)
            dz -= box * np.rint(dz / box)
            r2 = dx * dx + dy * dy + dz * dz + 0.8
            s6 = 1 / (r2 * r2 * r2) if r2 < cutoff * cutoff else 0.0
            pull = 24 * s6 * (2 * s6 - 1) / r2
            for axis, d in enumerate((dx, dy, dz)):
                force[i, axis] += pull * d
                force[j, axis] -= pull * d
            energy += s6 * (s6 - 1)
    return 4 * energy, forces.sum(axis=0)


@compiled
def conjugate_gradients(b, tolerance):
    rows, columns = b.shape
    x, r, ap, p = np.zeros_like(b), b.copy(), np.empty_like(b), np.zeros((rows + 2, columns + 2))
    p[1:-1, 1:-1] = b
    rr = np.sum(b * b)
    while np.sqrt(rr) > tolerance:
        curvature = after = 0.0
        for i in prange(rows):
            for j in range(columns):
                around = p[i + 2, j + 1] + p[i, j + 1] + p[i + 1, j + 2] + p[i + 1, j]
                ap[i, j] = 4.5 * p[i + 1, j + 1] - around
                curvature += p[i + 1, j + 1] * ap[i, j]
        alpha = rr / curvature
        for i in prange(rows):
            for j in range(columns):
                x[i, j] += alpha * p[i + 1, j + 1]
                r[i, j] -= alpha * ap[i, j]
                after += r[i, j] * r[i, j]
        beta, rr = after / rr, after
        for i in prange(rows):
            for j in range(columns):
                p[i + 1, j + 1] = r[i, j] + beta * p[i + 1, j + 1]
    return x
