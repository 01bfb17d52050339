"""The everyday programs that JAX refuses, rewritten for it."""

from functools import partial

import jax
import jax.numpy as jnp


@jax.jit
def kmeans_step(points, centres):
    label = jnp.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
    sums = jnp.zeros_like(centres).at[label].add(points)
    sizes = jnp.bincount(label, length=len(centres))
    return sums / jnp.maximum(sizes, 1)[:, None], label


@partial(jax.jit, static_argnums=2)
def diffusion(u, rate, steps):
    for _ in range(steps):
        around = (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
        )
        u = u.at[1:-1, 1:-1, 1:-1].add(rate * (around - 6 * u[1:-1, 1:-1, 1:-1]))
    return u


@jax.jit
def lennard_jones(position, i, j, box, cutoff):
    d = position[i] - position[j]
    d -= box * jnp.round(d / box)
    r2 = jnp.einsum("pk,pk->p", d, d) + 0.8
    s6 = jnp.where(r2 < cutoff**2, r2**-3, 0.0)
    pull = (24 * s6 * (2 * s6 - 1) / r2)[:, None] * d
    return 4 * jnp.sum(s6 * (s6 - 1)), jnp.zeros_like(position).at[i].add(pull).at[j].add(-pull)


@jax.jit
def conjugate_gradients(b, tolerance):
    def step(state):
        x, r, p, before = state
        padded = jnp.pad(p, 1)
        ap = 4.5 * p - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]
        alpha = before / jnp.vdot(p, ap)
        r = r - alpha * ap
        rr = jnp.vdot(r, r)
        return x + alpha * p, r, r + rr / before * p, rr

    start = jnp.zeros_like(b), b, b, jnp.vdot(b, b)
    return jax.lax.while_loop(lambda state: jnp.sqrt(state[3]) > tolerance, step, start)[0]
