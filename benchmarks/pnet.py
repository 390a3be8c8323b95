"""P-NET (Elmarakeby et al. 2021) on Reactome, with pathways planted in made-up patients.

Needs `GFFN_DATA`. Each seed plants three pathways of the lowest level, and gives their
places when all of that level are ranked by DeepLIFT.
"""

import os
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
from scipy.stats import rankdata

import gffn

from . import command

HEAD_WEIGHTS = [2, 7, 20, 54, 148, 400]
ALTERATIONS, RATE = 3, 0.02


def read(folder: Path):
    """The edges, the layers from the genes up, and the pathways' titles."""
    sets = gffn.read_edges(folder / "ReactomePathways.gmt.gz")
    members = pd.DataFrame({"source": sets.source, "target": sets.description})
    (path,) = folder.glob("reactome_pathways_relation*")
    tree = gffn.read_edges(path, reverse=True)
    tree = tree[tree.source.isin(members.target) & tree.target.isin(members.target)]
    tree = tree[tree.source.str.startswith("R-HSA-")]

    # Five levels from the top. Genes feed the pathways that have no child among these.
    layers = [sorted({*tree.target} - {*tree.source})]
    while len(layers) < len(HEAD_WEIGHTS) - 1:
        children = tree.source[tree.target.isin(layers[0])]
        layers.insert(0, sorted({*children}.difference(*layers)))
    kept = set().union(*layers)
    tree = tree[tree.source.isin(kept) & tree.target.isin(kept)]
    members = members[members.target.isin(kept - {*tree.target})]
    genes = members.source.unique()
    alterations = pd.DataFrame({"source": genes + " alterations", "target": genes})
    edges = pd.concat([alterations, members, tree])
    titles = dict(zip(sets.description, sets.target, strict=True))
    return edges, members, [[*genes], *layers], titles


def patients(members: pd.DataFrame, count: int, rng: np.random.Generator):
    """The more of a planted pathway's genes are altered, the likelier is the label 1."""
    genes, sizes = pd.Index(members.source.unique()), members.target.value_counts()
    planted = rng.choice(sorted(sizes.index[sizes.between(15, 40)]), 3, replace=False)
    x = rng.integers(0, 100, (count, len(genes), ALTERATIONS), np.int8) < 100 * RATE
    own = genes.get_indexer(members.source[members.target.isin(planted)].unique())
    burden = x[:, own].sum((1, 2))
    y = 3 * (burden - burden.mean()) / burden.std() + rng.logistic(size=count) > 0
    return planted, x.reshape(count, -1).view(np.int8), y.astype(np.float32)


def build(edges, layers, key):
    inputs = {f"{gene} alterations": ALTERATIONS for gene in layers[0]}
    net = gffn.from_edges(edges, inputs, output_neuron=gffn.Perceptron(), key=key)
    heads = {f"head {i}": layer for i, layer in enumerate(layers)}
    net = gffn.add_heads(net, heads, key=key).with_outputs([*heads])
    return net.with_dropout(0.1).with_dropout(dict.fromkeys(layers[0], 0.5))


def auc(scores: np.ndarray, y: np.ndarray) -> float:
    return float((rankdata(scores)[y == 1].mean() - (y.sum() + 1) / 2) / (1 - y).sum())


def seeds(options):
    edges, members, layers, titles = read(Path(os.environ["GFFN_DATA"], "reactome"))
    lowest, top = members.target.unique(), f"head {len(layers) - 1}"
    print(f"{len(layers[0]):,} genes, {sum(map(len, layers[1:])):,} pathways\n")
    timed = "Build, s", "Train, s", "Rank, s"
    yield "Seed", *timed, "Test AUC", f"Planted, among {len(lowest):,}"
    for seed in range(options.seeds):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        planted, x, y = patients(members, options.patients + 1000, rng)
        (test_x, test_y), clocks = (x[:1000], y[:1000]), [time.perf_counter()]
        net = build(edges, layers, key)
        clocks.append(time.perf_counter())
        net = gffn.fit(
            net,
            x[1000:],
            y[1000:],
            optimizer=optax.adam(3e-3),
            epochs=options.epochs,
            batch_size=128,
            loss="binary_cross_entropy",
            output_weights=np.divide(HEAD_WEIGHTS, sum(HEAD_WEIGHTS)),
            progress=False,
            key=key,
        ).net
        clocks.append(time.perf_counter())
        shares = gffn.attribute(net, test_x, of=top).to_frame()
        strength = shares[test_y == 1].mean() - shares[test_y == 0].mean()
        places = strength[lowest].rank(ascending=False)[planted].sort_values()
        clocks.append(time.perf_counter())
        score = auc(np.asarray(net(test_x))[:, -1], test_y)
        yield (
            seed,
            *np.diff(clocks).tolist(),
            score,
            ", ".join(f"{n:.0f}" for n in places),
        )
    if options.picture:
        net = net.subnetwork(top)
        values = strength[[*net.nodes]]
        ax = gffn.draw(net, view="flow", values=values, labels=titles)
        ax.figure.savefig(options.picture)


if __name__ == "__main__":
    parser = command.parser(__doc__)
    for name, default in ("patients", 8000), ("epochs", 10), ("seeds", 3):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--picture", help="a file for the last seed's flow diagram")
    command.show(seeds(parser.parse_args()))
