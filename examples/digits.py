"""Starts training a network in torch, loads its weights, and goes on with no framework.

The data are the handwritten digits that scikit-learn ships (E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository). It needs torch and scikit-learn.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits

import einfuse as ef


class Network(ef.nn.Module):
    def __init__(self):
        self.hidden, self.scores = ef.nn.Linear(64, 32), ef.nn.Linear(32, 10)

    def forward(self, x):
        return self.scores(ef.tanh(self.hidden(x)))


@ef.fuse
def cross_entropy(scores, one_hot):
    shifted = scores - ef.max(scores, axis=1, keepdims=True)
    return ef.mean(ef.log(ef.sum(ef.exp(shifted), axis=1)) - ef.sum(shifted * one_hot, axis=1))


def main(epochs=20):
    """Gives the difference from torch's outputs, and the test accuracy before and after."""
    images, labels = load_digits(return_X_y=True)
    images, one_hot = (images / 16).astype(np.float32), np.eye(10, dtype=np.float32)[labels]
    train, test = slice(1400), slice(1400, None)

    torch.manual_seed(0)
    source = torch.nn.Sequential()
    for name, layer in (
        ("hidden", torch.nn.Linear(64, 32)),
        ("tanh", torch.nn.Tanh()),
        ("scores", torch.nn.Linear(32, 10)),
    ):
        source.add_module(name, layer)
    optimiser = torch.optim.SGD(source.parameters(), lr=0.3)
    for _ in range(10):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(
            source(torch.from_numpy(images[train])), torch.from_numpy(labels[train])
        ).backward()
        optimiser.step()

    network = Network()
    network.load_state_dict(source.state_dict())
    difference = np.abs(
        network(images).numpy() - source(torch.from_numpy(images)).detach().numpy()
    ).max()
    print(f"outputs differ from torch's by {difference:.1e}")

    def accuracy():
        with ef.no_grad():
            return np.mean(network(images[test]).numpy().argmax(axis=1) == labels[test])

    before = accuracy()
    for _ in range(epochs):
        for start in range(0, train.stop, 50):
            cross_entropy(
                network(images[start : start + 50]), one_hot[start : start + 50]
            ).backward()
            with ef.no_grad():
                for parameter in network.parameters():
                    parameter -= 0.3 * parameter.grad
                    parameter.grad = None
    print(f"test accuracy: {before:.1%} as loaded, {accuracy():.1%} after {epochs} more epochs")
    return difference, before, accuracy()


if __name__ == "__main__":
    main()
