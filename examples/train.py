"""Trains a small convolutional network on scikit-learn's handwritten digits, with both passes in native code.

python examples/train.py           # through torch.compile
python examples/train.py --lazy    # the same eager code, traced lazily, optimizer included
"""

import argparse
import contextlib

import torch
from sklearn.datasets import load_digits
from torch import nn

import confluir.lazy

EPOCHS, BATCH, HELD_OUT = 10, 50, 297


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )


def digits():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    return images[order].float().view(-1, 1, 8, 8) / 16, labels[order]


def train(lazy=False):
    """Returns the accuracy on digits that it has not seen."""
    torch.manual_seed(0)
    model, (images, labels) = network(), digits()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    def loss_of(images, labels):
        return nn.functional.cross_entropy(model(images), labels)

    if not lazy:
        loss_of = torch.compile(loss_of, backend="confluir", options={"fallback": False})
    with confluir.lazy.tracing(fallback=False) if lazy else contextlib.nullcontext():
        for epoch in range(EPOCHS):
            losses = []
            for batch in (torch.randperm(len(labels) - HELD_OUT) + HELD_OUT).split(BATCH):
                optimizer.zero_grad()
                loss = loss_of(images[batch], labels[batch])
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch + 1:2}: loss {sum(losses) / len(losses):.4f}")

    return (model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lazy", action="store_true", help="trace lazily instead of using torch.compile")
    print(f"accuracy on {HELD_OUT} unseen digits: {train(parser.parse_args().lazy):.1%}")
