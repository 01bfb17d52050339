"""Everyday array programs, as people write them, in plain NumPy, with no thought of a compiler.

`PROGRAMS` maps a name to `(function, make)`. `make(rng, k)` gives the arguments, with about `k` times the usual work.
The bodies are the benchmark: they are to get faster without being edited.
"""

import numpy as np

PROGRAMS = {}


def program(make):
    def register(function):
        PROGRAMS[function.__name__] = function, make
        return function

    return register


def check(found, expected):
    """Results agree to the square root of their precision, since sums are reordered."""
    for ours, theirs in zip(
        *[x if isinstance(x, tuple) else (x,) for x in (found, expected)], strict=True
    ):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        allowed = (
            np.finfo(theirs.dtype).eps ** 0.5 * np.abs(theirs).max()
            if theirs.dtype.kind == "f"
            else 0
        )
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, strict=True)


def spd(rng, *batch, size):
    a = rng.standard_normal((*batch, size, size))
    return a @ a.swapaxes(-1, -2) + size * np.eye(size)


def count(base, k, power=1.0):
    return max(4, round(base * k**power))


@program(lambda r, k: (r.standard_normal((n := count(1500, k, 0.5), 3)), r.random(n), 0.01))
def gravity(position, mass, softening):
    d = position[None, :, :] - position[:, None, :]
    r2 = (d**2).sum(axis=-1) + softening**2
    return (d * (mass[None, :] * r2**-1.5)[..., None]).sum(axis=1)


@program(lambda r, k: (r.standard_normal((count(60_000, k), 8)), r.standard_normal((24, 8))))
def kmeans_step(points, centres):
    distance = np.linalg.norm(points[:, None] - centres, axis=2)
    label = distance.argmin(axis=1)
    sums = np.zeros_like(centres)
    np.add.at(sums, label, points)
    sizes = np.bincount(label, minlength=len(centres))
    return sums / np.maximum(sizes, 1)[:, None], label


@program(lambda r, k: (r.random((count(96, k, 1 / 3),) * 3), 0.1, 10))
def diffusion(u, rate, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += rate * (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
            - 6 * u[1:-1, 1:-1, 1:-1]
        )
    return u


@program(
    lambda r, k: (
        r.standard_normal((n := count(40_000, k), 6)),
        spd(r, n, size=6),
        r.standard_normal((n, 3)),
        np.eye(6) + 0.1 * np.eye(6, k=3),
        np.eye(3, 6),
        0.01 * np.eye(6),
        0.5 * np.eye(3),
    )
)
def kalman_step(x, p, z, f, h, q, r):
    x, p = x @ f.T, f @ p @ f.T + q
    gain = np.linalg.solve(h @ p @ h.T + r, h @ p).transpose(0, 2, 1)
    x = x + np.einsum("nij,nj->ni", gain, z - x @ h.T)
    return x, (np.eye(6) - gain @ h) @ p


@program(lambda r, k: (0.1 * r.standard_normal((count(200_000, k), 3, 3)), 1.2, 0.8))
def neo_hookean_stress(displacement_gradient, lam, mu):
    f = np.eye(3) + displacement_gradient
    f_inv_t = np.linalg.inv(f).swapaxes(-1, -2)
    return mu * (f - f_inv_t) + lam * np.log(np.linalg.det(f))[:, None, None] * f_inv_t


@program(lambda r, k: tuple(r.standard_normal((3, 8, count(1024, k, 0.5), 64), dtype=np.float32)))
def causal_attention(q, k, v):
    n = q.shape[1]
    scores = q @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5
    scores = np.where(np.arange(n)[:, None] >= np.arange(n), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


@program(
    lambda r, k: tuple(
        r.standard_normal(s, dtype=np.float32) / 8
        for s in [(count(8192, k), 96), (96, 384), 384, (384, 96)]
    )
)
def feed_forward(x, w1, b1, w2):
    h = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    h = h @ w1 + b1
    return x + 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h))) @ w2


@program(
    lambda r, k: (
        r.standard_normal((n := count(300_000, k), 4), dtype=np.float32),
        r.standard_normal((n, 3), dtype=np.float32),
    )
)
def splat_covariance(quaternion, log_scale):
    w, x, y, z = (quaternion / np.linalg.norm(quaternion, axis=1, keepdims=True)).T
    rotation = np.stack(
        [
            1 - 2 * (y * y + z * z),
            2 * (x * y - w * z),
            2 * (x * z + w * y),
            2 * (x * y + w * z),
            1 - 2 * (x * x + z * z),
            2 * (y * z - w * x),
            2 * (x * z - w * y),
            2 * (y * z + w * x),
            1 - 2 * (x * x + y * y),
        ],
        axis=1,
    ).reshape(-1, 3, 3)
    m = rotation * np.exp(log_scale)[:, None, :]
    return m @ m.transpose(0, 2, 1)


def pair_list(r, k):
    n = count(20_000, k)
    i = np.repeat(np.arange(n), 30)
    return 6 * r.random((n, 3)), i, (i + r.integers(1, min(n, 200), len(i))) % n, 6.0, 2.5


@program(pair_list)
def lennard_jones(position, i, j, box, cutoff):
    d = position[i] - position[j]
    d -= box * np.round(d / box)
    r2 = np.einsum("pk,pk->p", d, d) + 0.8
    s6 = np.where(r2 < cutoff**2, r2**-3, 0.0)
    pull = (24 * s6 * (2 * s6 - 1) / r2)[:, None] * d
    force = np.zeros_like(position)
    np.add.at(force, i, pull)
    np.add.at(force, j, -pull)
    return 4 * np.sum(s6 * (s6 - 1)), force


@program(
    lambda r, k: (
        r.standard_normal((count(50_000, k), 5)),
        r.standard_normal((12, 5)),
        spd(r, 12, size=5),
        np.full(12, 1 / 12),
    )
)
def mixture_responsibilities(x, means, covariances, weights):
    lower = np.linalg.cholesky(covariances)
    white = np.einsum("kij,nkj->nki", np.linalg.inv(lower), x[:, None] - means)
    log_det = np.log(np.diagonal(lower, axis1=1, axis2=2)).sum(1)
    log_p = np.log(weights) - log_det - 0.5 * np.square(white).sum(2)
    p = np.exp(log_p - log_p.max(1, keepdims=True))
    return p / p.sum(1, keepdims=True)


DIRECTIONS = np.array([(x, y) for x in (0, 1, -1) for y in (0, 1, -1)])
LATTICE_WEIGHTS = np.array([4 / 9 / 4 ** (abs(x) + abs(y)) for x, y in DIRECTIONS])


@program(lambda r, k: (1 + 0.01 * r.random((9, n := count(512, k, 0.5), n)), 1.6))
def lattice_boltzmann(f, omega):
    density = f.sum(axis=0)
    velocity = np.einsum("qd,qxy->dxy", DIRECTIONS, f) / density
    along = 3 * np.tensordot(DIRECTIONS, velocity, axes=1)
    rest = (
        LATTICE_WEIGHTS[:, None, None]
        * density
        * (1 + along + 0.5 * along**2 - 1.5 * (velocity**2).sum(axis=0))
    )
    f = f + omega * (rest - f)
    return np.stack(
        [np.roll(f[q], (int(x), int(y)), axis=(0, 1)) for q, (x, y) in enumerate(DIRECTIONS)]
    )


@program(lambda r, k: (r.uniform(-80, 80, (count(4000, k), 2)), r.uniform(-80, 80, (400, 2))))
def nearest_station(places, stations):
    lat1, lon1 = np.radians(places).T[:, :, None]
    lat2, lon2 = np.radians(stations).T
    a = (
        np.sin((lat2 - lat1) / 2) ** 2
        + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    )
    distance = 2 * 6371 * np.arctan2(np.sqrt(a), np.sqrt(1 - a))
    return distance.argmin(axis=1), distance.min(axis=1)


def tetrahedra(r, k):
    n = count(150_000, k)
    corners = np.tile(np.eye(4, 3), (n // 4 + 2, 1))[: n + 3]
    return corners + 0.1 * r.random(corners.shape), np.arange(n)[:, None] + np.arange(4)


@program(tetrahedra)
def element_stiffness(nodes, cells):
    corners = nodes[cells]
    jacobian = corners[:, 1:] - corners[:, :1]
    gradients = np.linalg.inv(jacobian) @ np.array([[-1.0, 1, 0, 0], [-1, 0, 1, 0], [-1, 0, 0, 1]])
    volume = np.abs(np.linalg.det(jacobian)) / 6
    return np.einsum("e,edi,edj->eij", volume, gradients, gradients)


@program(lambda r, k: (r.random((n := count(700, k, 0.5), n)), 1e-2))
def conjugate_gradients(b, tolerance):
    """Branches on a value in every iteration."""

    def apply(u):
        padded = np.pad(u, 1)
        return 4.5 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]

    x, r = np.zeros_like(b), b.copy()
    p, rr = r.copy(), np.vdot(r, r)
    while np.sqrt(rr) > tolerance:
        ap = apply(p)
        alpha = rr / np.vdot(p, ap)
        x += alpha * p
        r -= alpha * ap
        rr, before = np.vdot(r, r), rr
        p = r + rr / before * p
    return x


@program(
    lambda r, k: (
        *r.uniform(5, 30, (2, n := count(1_000_000, k))),
        r.uniform(0.25, 5, n),
        0.02,
        0.3,
    )
)
def option_prices(spot, strike, years, rate, volatility):
    def normal_cdf(d):
        t = 1 / (1 + 0.2316419 * np.abs(d))
        series = t * (
            0.31938153
            + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        )
        tail = 0.3989422804014327 * np.exp(-0.5 * d * d) * series
        return np.where(d > 0, 1 - tail, tail)

    spread = volatility * np.sqrt(years)
    d = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    return spot * normal_cdf(d) - strike * np.exp(-rate * years) * normal_cdf(d - spread)


@program(lambda r, k: (*r.random((2, n := count(600, k, 0.5), n)), 8))
def gray_scott(u, v, steps):
    def laplacian(z):
        return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z

    for _ in range(steps):
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        v = v + 0.08 * laplacian(v) + reaction - 0.095 * v
    return u, v


@program(
    lambda r, k: (
        r.standard_normal((n := count(100_000, k), 32)),
        r.integers(0, 2, n),
        r.standard_normal(32) / 6,
    )
)
def logistic_gradient(features, labels, weights):
    p = 1 / (1 + np.exp(-(features @ weights)))
    loss = -np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p))
    return loss, features.T @ (p - labels) / len(labels)


@program(
    lambda r, k: (*r.standard_normal((2, n := count(2000, k, 0.5), 4)), r.standard_normal(n), 0.7)
)
def kernel_regression(queries, points, values, width):
    squares = ((queries[:, None, :] - points[None, :, :]) ** 2).sum(-1)
    weights = np.exp(-squares / (2 * width**2))
    return weights @ values / weights.sum(axis=1)


def triangles(r, k):
    n = count(200_000, k)
    return r.standard_normal((n + 2, 3)), np.arange(n)[:, None] + np.arange(3)


@program(triangles)
def face_normals(vertices, faces):
    a, b, c = vertices[faces[:, 0]], vertices[faces[:, 1]], vertices[faces[:, 2]]
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    return normals / lengths[:, None], 0.5 * lengths.sum()


@program(lambda r, k: (r.random((n := count(1500, k, 0.5), n), dtype=np.float32),))
def sobel_edges(image):
    p = np.pad(image, 1, mode="edge")
    across = p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:] - p[:-2, :-2] - 2 * p[1:-1, :-2] - p[2:, :-2]
    down = p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:] - p[:-2, :-2] - 2 * p[:-2, 1:-1] - p[:-2, 2:]
    strength = np.sqrt(across**2 + down**2)
    return strength / strength.max()
