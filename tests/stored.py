"""What the pickles in `data/` were made from. Run this with a release to store that release's."""

import pickle
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

import einfuse as ef

SCALE, OFFSET = 2.0, np.arange(3.0)
TURN = ef.sparse([[0, 1, 0], [0, 0, 1], [1, 0, 0]])


@ef.fuse
def operator(x, rows, power=2):
    work = ef.zeros((100, 3))
    work[:, 1:] = ef.gather(x, rows)[:, :2] ** power * SCALE
    return ef.einsum("ij,nj->ni", TURN, work / x.shape[1]) + OFFSET


class Network(ef.nn.Module):
    def __init__(self):
        self.layer = ef.nn.Linear(3, 2, dtype="float64")
        self.layer.load_state_dict({"weight": np.arange(6.0).reshape(2, 3), "bias": [1.0, -1.0]})

    @ef.fuse
    def forward(self, x):
        return ef.tanh(self.layer(x) / 10)


def arguments():
    return np.arange(15.0).reshape(5, 3), np.arange(100) % 5


def samples():
    network = Network()
    return {
        "tensor": ef.asarray(np.arange(6, dtype=np.int16).reshape(2, 3)).T,
        "bfloat16": ef.asarray([1.5, -2.0], "bfloat16"),
        "variable": ef.variable([1.0, 2.0]),
        "module": network,
        "method": network.forward,
        "sparse": TURN,
        "kernel": ef.compile("ij,jk", np.eye(3), np.eye(3), dtype="float64", schedule="stream"),
        "fused": operator,
        "frozen": ef.compile(operator, *arguments(), power=3),
        "functions": {name: getattr(ef, name) for name in ef.__all__ if name not in ("nn", "cuda")},
    }


if __name__ == "__main__":
    # Under its own name, which is what the pickle must hold.
    Path(sys.argv[1]).write_bytes(pickle.dumps(import_module("tests.stored").samples()))
