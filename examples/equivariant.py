"""An equivariant convolution as one kernel, checked against e3nn and trained on forces.

It needs torch and e3nn, which supplies the coefficients, the harmonics and the reference.
"""

from math import sqrt

import torch
from e3nn import o3

import einfuse as ef

DEGREES = range(3)
PATHS = [
    (a, b, c)
    for a in DEGREES
    for b in DEGREES
    for c in DEGREES
    if abs(a - b) <= c <= a + b and (a + b + c) % 2 == 0
]
"""The degrees of the feature, the harmonic and the output in each of the 11 products."""
COEFFICIENTS = [
    sqrt(2 * path[2] + 1) * o3.wigner_3j(*path, dtype=torch.float64).numpy() for path in PATHS
]
SPARSE = [ef.sparse(coefficients) for coefficients in COEFFICIENTS]


def convolution(ops, coefficients, features, harmonics, weights, senders, receivers):
    """`ops` is einfuse, or another library with its four functions."""
    edges, channels = senders.shape[0], int(weights.shape[1]) // len(PATHS)
    sent = ops.gather(features, senders)
    messages = []
    for n, ((a, b, _), mixing) in enumerate(zip(PATHS, coefficients, strict=True)):
        feature = sent[:, channels * a**2 : channels * (a + 1) ** 2].reshape(
            edges, channels, 2 * a + 1
        )
        harmonic, weight = (
            harmonics[:, b**2 : (b + 1) ** 2],
            weights[:, channels * n : channels * (n + 1)],
        )
        messages.append(
            ops.einsum("ijk,zui,zj,zu->zuk", mixing, feature, harmonic, weight).reshape(edges, -1)
        )
    return ops.scatter_add(ops.concat(messages, 1), receivers, features.shape[0])


@ef.fuse
def fused_convolution(*arrays):
    return convolution(ef, SPARSE, *arrays)


def e3nn_convolution(channels):
    """The same operator, as e3nn's users write it."""
    irreps = [o3.Irrep(degree, (-1) ** degree) for degree in DEGREES]
    product = o3.TensorProduct(
        [(channels, irrep) for irrep in irreps],
        [(1, irrep) for irrep in irreps],
        [(channels, irreps[c]) for _, _, c in PATHS],
        [(a, b, n, "uvu", True) for n, (a, b, _) in enumerate(PATHS)],
        shared_weights=False,
        internal_weights=False,
    )

    def apply(features, harmonics, weights, senders, receivers):
        messages = product(features[senders], harmonics, weights)
        return messages.new_zeros(len(features), messages.shape[1]).index_add(
            0, receivers, messages
        )

    return apply


class Potential(torch.nn.Module):
    """The energy of some atoms, from two convolutions over all pairs."""

    def __init__(self, convolve, channels):
        super().__init__()
        self.convolve = convolve
        hidden = o3.Irreps([(channels, (degree, (-1) ** degree)) for degree in DEGREES])
        messages = o3.Irreps([(channels, (c, (-1) ** c)) for _, _, c in PATHS])
        self.embedding = torch.nn.Parameter(torch.randn(channels))
        self.radial = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Linear(8, 16), torch.nn.SiLU(), torch.nn.Linear(16, channels * len(PATHS))
            )
            for _ in range(2)
        )
        self.mixes = torch.nn.ModuleList([o3.Linear(messages, hidden), o3.Linear(messages, "0e")])

    def forward(self, positions, senders, receivers):
        """The energy, and the forces."""
        positions = positions.detach().requires_grad_()
        offsets = positions[senders] - positions[receivers]
        harmonics = o3.spherical_harmonics(
            list(DEGREES), offsets, normalize=True, normalization="component"
        )
        lengths = torch.exp(
            -4 * (offsets.norm(dim=1, keepdim=True) - torch.linspace(0.5, 3, 8)) ** 2
        )
        features = torch.nn.functional.pad(self.embedding, (0, 8 * len(self.embedding))).repeat(
            len(positions), 1
        )
        for radial, mix in zip(self.radial, self.mixes, strict=True):
            features = mix(self.convolve(features, harmonics, radial(lengths), senders, receivers))
        energy = features.sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]


def clusters(count, atoms=5):
    """Positions, the pairs within each cluster, and the forces of a Morse potential."""
    corners = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]])[:atoms]
    positions = (
        (1.2 * corners + 0.15 * torch.randn(count, atoms, 3)).reshape(-1, 3).requires_grad_()
    )
    pairs = torch.block_diag(*[1 - torch.eye(atoms)] * count).nonzero().T.contiguous()
    energy = (
        (1 - torch.exp(1.3 - (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1))) ** 2
    ).sum() / 2
    return (positions.detach(), *pairs), -torch.autograd.grad(energy, positions)[0]


def main(channels=8, steps=150):
    """Gives the differences from e3nn, and the loss at each step."""
    torch.manual_seed(0)
    inputs, target = clusters(16)
    model, outcomes = Potential(None, channels), []
    for model.convolve in (e3nn_convolution(channels), fused_convolution):
        energy, forces = model(*inputs)
        slopes = torch.autograd.grad(
            (forces - target).square().mean(), list(model.parameters()), materialize_grads=True
        )
        outcomes.append([energy, forces, torch.cat([slope.flatten() for slope in slopes])])
    differences = [
        ((ours - theirs).abs().max() / theirs.abs().max()).item()
        for theirs, ours in zip(*outcomes, strict=True)
    ]
    for name, difference in zip(
        ("energy", "forces", "gradient of the loss on forces"), differences, strict=True
    ):
        print(f"{name}: differs from e3nn by {difference:.1e}")

    optimiser, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = (model(*inputs)[1] - target).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"loss on forces: {losses[0]:.4f} at first, {losses[-1]:.4f} after {steps} steps")
    return differences, losses


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    main()
