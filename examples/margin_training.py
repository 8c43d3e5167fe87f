"""Train a small classifier twice, without and with the margin loss, and certify both."""

import torch
from torch import nn

import lyapcert

RADIUS = 0.3


def spirals(count):
    """Three interleaved arms in the plane, with six more features of pure noise."""
    labels = torch.randint(3, (count,))
    length = 0.5 + 2.5 * torch.rand(count)
    angle = length + labels * 2 * torch.pi / 3
    plane = length[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return torch.cat([plane + 0.1 * torch.randn(count, 2), torch.randn(count, 6)], 1), labels


def train(x, labels, margin):
    torch.manual_seed(1)
    layers = nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)
    classifier = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(classifier.parameters(), lr=0.02)
    if margin:
        lyapcert.attach(optimizer, lyapcert.MarginLoss(classifier, x, labels, radius=1.5 * RADIUS))
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(classifier(x), labels).backward()
        optimizer.step()
    return classifier


def main():
    torch.manual_seed(0)
    training, test = spirals(1000), spirals(300)
    certified = {}
    for name, margin in (("cross-entropy", False), ("with the margin loss", True)):
        radii = lyapcert.certified_radii(train(*training, margin), *test)
        certified[name] = (radii > RADIUS).mean()
        print(f"{name}: {(radii > 0).mean():.1%} right, {certified[name]:.1%} certified")
    return certified


if __name__ == "__main__":
    main()
