"""A matrix-free, high-order Poisson solver on a curved hexahedral mesh, with conjugate gradients.

It solves -div grad u = f with a known solution, prints the order of convergence, compares the lowest
order with scikit-fem, and plots the errors. It needs scikit-fem and matplotlib.
"""

import sys

import numpy as np
from numpy.polynomial import legendre

import einfuse as ef

SYMMETRIC = ((0, 1, 2), (1, 3, 4), (2, 4, 5))
"""Where each entry of a symmetric 3x3 matrix is kept."""


def laplacian(ops, u, dofs, basis, slope, metric):
    """The stiffness matrix times `u`. `ops` is einfuse, or another library with its three functions."""
    local = ops.gather(u, dofs)
    directions = [[slope if axis == d else basis for axis in range(3)] for d in range(3)]
    gradient = [ops.einsum("ai,bj,ck,eijk->eabc", *matrices, local) for matrices in directions]
    total = None
    for row, matrices in zip(SYMMETRIC, directions, strict=True):
        x, y, z = (metric[:, entry] * part for entry, part in zip(row, gradient, strict=True))
        tested = ops.einsum("ai,bj,ck,eabc->eijk", *matrices, x + y + z)
        total = tested if total is None else total + tested
    return ops.scatter_add(total, dofs, u.shape[0])


@ef.fuse
def geometry(nodes, dofs, basis, slope, weights):
    """At each quadrature point: its position, its volume, and the metric of the Laplacian."""
    local = ef.gather(nodes, dofs)
    directions = [[slope if axis == d else basis for axis in range(3)] for d in range(3)]
    columns = [ef.einsum("ai,bj,ck,eijkx->eabcx", *matrices, local) for matrices in directions]
    inverse, determinant = ef.inv_det(ef.stack(columns, axis=-1))
    volume = ef.einsum("a,b,c,eabc->eabc", weights, weights, weights, determinant)
    metric = ef.einsum("eabc,eabcmx,eabcnx->emnabc", volume, inverse, inverse)
    entries = [metric[:, m, n] for m in range(3) for n in range(m, 3)]
    return (
        ef.einsum("ai,bj,ck,eijkx->eabcx", basis, basis, basis, local),
        volume,
        ef.stack(entries, axis=1),
    )


class Space:
    """Continuous polynomials of some order on a bent cube of `cells` cubed elements."""

    def __init__(self, cells, order):
        lobatto = np.concatenate([[-1], legendre.Legendre.basis(order).deriv().roots().real, [1]])
        points, weights = legendre.leggauss(order + 2)
        lagrange = np.linalg.inv(legendre.legvander(lobatto, order))
        self.basis = legendre.legval(points, lagrange).T.copy()
        self.slope = legendre.legval(points, legendre.legder(lagrange)).T.copy()

        line = (
            np.append((np.arange(cells)[:, None] + (lobatto[:-1] + 1) / 2).ravel(), cells) / cells
        )
        cube = np.stack(np.meshgrid(line, line, line, indexing="ij"), axis=-1).reshape(-1, 3)
        self.on_boundary = ((cube == 0) | (cube == 1)).any(axis=1)
        self.nodes = cube + 0.08 * np.sin(np.pi * np.roll(cube, 1, axis=1)) * np.cos(
            2 * np.roll(cube, 2, axis=1)
        )
        numbers = np.arange(len(cube), dtype=np.int32).reshape([len(line)] * 3)
        windows = np.lib.stride_tricks.sliding_window_view(numbers, [order + 1] * 3)
        self.dofs = windows[::order, ::order, ::order].reshape(-1, *[order + 1] * 3).copy()
        self.points, self.volume, self.metric = geometry(
            self.nodes, self.dofs, self.basis, self.slope, weights
        )

    def at_points(self, u):
        return ef.einsum("ai,bj,ck,eijk->eabc", *[self.basis] * 3, ef.gather(u, self.dofs))

    def load(self, f):
        tested = ef.einsum(
            "ai,bj,ck,eabc,eabc->eijk", *[self.basis] * 3, self.volume, f(self.points)
        )
        return ef.scatter_add(tested, self.dofs, len(self.nodes))


def exact(x):
    return np.sin(2 * x[..., 0]) * np.cos(3 * x[..., 1]) * np.exp(x[..., 2])


def source(x):
    return 12 * exact(x)


def solve(space):
    u = np.where(space.on_boundary, exact(space.nodes), 0)
    stiffness = ef.compile(
        lambda v: ef.where(
            space.on_boundary,
            0,
            laplacian(ef, v, space.dofs, space.basis, space.slope, space.metric),
        ),
        u,
    )
    residual = np.where(space.on_boundary, 0, space.load(source)) - stiffness(u)
    direction, norm = residual.copy(), ef.einsum("i,i", residual, residual)
    goal = 1e-24 * norm
    while norm > goal:
        product = stiffness(direction)
        step = norm / ef.einsum("i,i", direction, product)
        u += step * direction
        residual -= step * product
        norm, previous = ef.einsum("i,i", residual, residual), norm
        direction = residual + norm / previous * direction
    return u


def error(cells, order):
    space = Space(cells, order)
    difference = space.at_points(solve(space)) - exact(space.points)
    return np.sqrt(np.sum(space.volume * difference**2))


def distance_from_scikit_fem(cells):
    """The largest difference between the two solutions with trilinear elements."""
    import skfem
    from skfem.models.poisson import laplace

    space, corners = Space(cells, 1), skfem.ElementHex1.doflocs.astype(int)
    mesh = skfem.MeshHex(space.nodes.T.copy(), space.dofs[:, *corners.T].T.copy())
    basis = skfem.Basis(mesh, skfem.ElementHex1(), intorder=5)
    load = skfem.LinearForm(lambda v, w: source(np.moveaxis(w.x, 0, -1)) * v).assemble(basis)
    system = skfem.condense(
        laplace.assemble(basis), load, x=exact(space.nodes), D=np.flatnonzero(space.on_boundary)
    )
    return np.abs(skfem.solve(*system) - solve(space)).max()


def main(picture="poisson.png"):
    import matplotlib.pyplot as plt

    print(f"largest difference from scikit-fem at order 1: {distance_from_scikit_fem(6):.1e}")
    cells = np.array([2, 4, 8])
    for order in (1, 2, 3, 4):
        errors = [error(count, order) for count in cells]
        rate = np.log2(errors[-2] / errors[-1])
        print(
            f"order {order}: error {errors[-1]:.1e}, falling as h^{rate:.2f} (theory: h^{order + 1})"
        )
        plt.loglog(1 / cells, errors, "o-", label=f"order {order}, slope {rate:.1f}")
    plt.gca().set(
        xlabel="element size", ylabel="L2 error", title="Poisson's equation on a curved mesh"
    )
    plt.legend()
    plt.savefig(picture, dpi=90)
    print(f"wrote {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
