"""NeST-VNN (Park et al. 2024) on its sample of drug responses, beside ridge regression.

Needs `GFFN_DATA`. The small start and the optimiser's settings are those of the authors'
code. Each seed sets a fifth of the training cell lines aside, to choose the epoch and the
ridge's penalty. The test set's cell lines are others.
"""

import os
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd

import gffn

from . import command


def read(folder: Path):
    """The edges, the inputs' sizes, and the examples `(cell, x, y)` of both sets."""

    def table(name):
        return pd.read_table(folder / name, header=None)

    genes, cells = table("gene2ind.txt")[1], pd.Index(table("cell2ind.txt")[1])
    kinds = "mutation", "cndeletion", "cnamplification"
    matrices = [
        np.loadtxt(folder / f"cell2{k}.txt.gz", "i1", delimiter=",") for k in kinds
    ]
    x = np.stack(matrices, 2).reshape(len(cells), -1)
    alterations = pd.DataFrame({"source": genes + " alterations", "target": genes})
    ontology = gffn.read_edges(folder / "ontology.txt", reverse=True)
    edges = pd.concat([alterations, ontology[["source", "target"]]])
    sets = [table(f"{name}_data.txt.gz") for name in ("training", "test")]
    rows = [(cells.get_indexer(own[0]), own[2].to_numpy()) for own in sets]
    return edges, dict.fromkeys(alterations.source, 3), *((c, x[c], y) for c, y in rows)


def discordance(outputs, ys):
    """One minus each head's concordance correlation; the root's head comes first."""
    ys = ys.reshape(-1, 1)
    covariance = ((outputs - outputs.mean(0)) * (ys - ys.mean())).mean(0)
    spread = outputs.var(0) + ys.var() + (outputs.mean(0) - ys.mean()) ** 2
    losses = 1 - 2 * covariance / spread
    return losses[0] + 0.2 * losses[1:].sum()


def correlation(outputs, ys):
    return np.corrcoef(outputs[:, 0], ys.ravel())[0, 1]


def train(edges, inputs, training, validation, key):
    terms = [*edges.target[len(inputs) :].unique()]  # the root is the first
    neuron = dict.fromkeys(terms, gffn.Perceptron(4, "tanh"))
    net = gffn.from_edges(edges, inputs, neuron=neuron, key=key)
    net = gffn.add_heads(net.with_batch_norm(net.nodes), terms, key=key)
    net = net.with_outputs(net.outputs[1:])  # the heads, without the root itself
    return gffn.fit(
        net.with_flat_params(0.1 * net.flat_params()),
        *training,
        optimizer=optax.adamw(1e-3, b2=0.99, eps=1e-5, weight_decay=1e-3),
        epochs=300,
        batch_size=64,
        loss=discordance,
        validation=validation,
        metrics={"r": correlation},
        monitor=("r", "max"),
        patience=30,
        progress=False,
        key=key,
    )


def ridge(training, validation):
    """A prediction function, with the penalty that does best on the validation data."""
    (x, y), centre = training, training[0].mean(0)
    u, s, vt = np.linalg.svd(x - centre, full_matrices=False)
    projected = u.T @ (y - y.mean())
    fits = [vt.T @ (s / (s * s + own) * projected) for own in np.geomspace(1, 1e5, 21)]
    best = max(
        fits, key=lambda w: correlation(validation[0] @ w[:, None], validation[1])
    )
    return lambda x: (x - centre) @ best[:, None] + y.mean()


def seeds():
    yield (
        "Seed",
        "Epochs",
        "Best epoch",
        "Seconds",
        "NeST-VNN's test r",
        "Ridge's test r",
    )
    folder = Path(os.environ["GFFN_DATA"], "nest")
    (edges, inputs, (cell, x, y), (_, *test)), found = read(folder), []
    for seed in range(5):
        is_held = np.random.default_rng(seed).random(cell.max() + 1)[cell] < 0.2
        parts = (x[~is_held], y[~is_held]), (x[is_held], y[is_held])
        start = time.perf_counter()
        result = train(edges, inputs, *parts, jax.random.key(seed))
        seconds = time.perf_counter() - start
        models = result.net, ridge(*parts)
        found.append([float(correlation(model(test[0]), test[1])) for model in models])
        yield seed, len(result.history), result.history.best_epoch, seconds, *found[-1]
    yield "Mean", "", "", "", *np.mean(found, 0).tolist()


if __name__ == "__main__":
    command.parser(__doc__).parse_args()
    command.show(seeds())
