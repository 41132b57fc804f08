"""A graph convolution finds three communities among 6,000 nodes, from 150 labels and very noisy features."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import nn

NODES, CLASSES, FEATURES, LABELLED, LINKS = 6000, 3, 16, 150, 8


class GraphConvolution(nn.Module):
    """Kipf and Welling's two layers, A·relu(A·X·W₁)·W₂. It is called on the numbers of some nodes."""

    buffers = ("features",)

    def __init__(self, graph, features, *, key):
        first, second = fs.random.split(key)
        self.graph, self.features = nn.freeze(graph), features
        self.hidden, self.output = nn.Linear(FEATURES, 16, key=first), nn.Linear(16, CLASSES, key=second)

    def __call__(self, nodes, key=None):
        hidden = nn.relu(self.graph @ self.hidden(self.features))
        return (self.graph @ self.output(hidden))[nodes]


def adjacency(sources, targets):
    """Links both ways and from each node to itself, each divided by the square roots of its ends' degrees."""
    loops = np.arange(NODES)
    rows, columns = np.concatenate([sources, targets, loops]), np.concatenate([targets, sources, loops])
    degrees, order = np.bincount(rows), np.argsort(rows)
    weights = (1 / np.sqrt(degrees[rows] * degrees[columns])).astype(np.float32)
    return nn.CSRMatrix(weights[order], columns[order], np.cumsum([0, *degrees]), (NODES, NODES))


def main():
    rng, nodes = np.random.default_rng(0), np.arange(NODES)
    labels = nodes % CLASSES
    features = (np.eye(CLASSES, FEATURES)[labels] + rng.normal(0, 1.2, (NODES, FEATURES))).astype(np.float32)
    sources = np.repeat(nodes, LINKS)
    communities = np.where(rng.random(len(sources)) < 0.7, labels[sources], rng.integers(CLASSES, size=len(sources)))
    targets = CLASSES * rng.integers(NODES // CLASSES, size=len(sources)) + communities

    figure, panels = plt.subplots(1, 2, figsize=(6, 3), layout="constrained")
    graphs = {"Without the links": adjacency(sources[:0], targets[:0]), "With them": adjacency(sources, targets)}
    for panel, (name, graph) in zip(panels, graphs.items()):
        model = GraphConvolution(graph, features, key=fs.random.key(0))
        data, optimizer = (nodes[:LABELLED], labels[:LABELLED]), fs.optim.AdamW(0.02)
        model, _ = nn.fit(model, data, loss=nn.cross_entropy, optimizer=optimizer, epochs=60, batch_size=LABELLED)
        logits, truth = model(nodes[LABELLED:]), labels[LABELLED:]
        print(f"{name}: {np.mean(logits.argmax(1) == truth):.1%} of the other nodes are placed right")
        plane = logits[:900] @ np.exp(2j * np.pi * np.arange(CLASSES) / CLASSES)
        panel.scatter(plane.real, plane.imag, s=4, c=[f"C{label}" for label in truth[:900]], linewidths=0)
        panel.set(title=name, xticks=[], yticks=[])
    figure.savefig("sparse.png", dpi=90)


if __name__ == "__main__":
    main()
