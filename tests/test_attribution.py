"""After training on a planted signal, sensitivities find where it was planted."""

import numpy as np
import optax
import pandas as pd

import gffn


def ranking(net, pathway, key):
    """Ranks the nodes that read only genes, after training on this one's genes."""
    rng = np.random.default_rng(0)
    genes = rng.permutation(np.array(net.inputs, object))
    frame = pd.DataFrame(rng.normal(size=(4096, len(genes))), columns=genes)
    own = frame[[*net.graph.predecessors(pathway)]]
    ys = np.tanh(2 * own.sum(axis=1) / np.sqrt(own.shape[1])).to_numpy()
    optimizer = optax.adamw(1e-2, weight_decay=0.3)
    net = gffn.fit(
        net, frame, ys, optimizer=optimizer, epochs=25, batch_size=256, key=key
    ).net
    some = frame[:256]
    effect = gffn.sensitivities(net, some).to_frame().abs().mean()
    effect = effect * net.node_outputs(some).to_frame().std()
    return effect[[*net.graph.layers()[0]]].sort_values(ascending=False)


def test_a_generated_ontology(key, float32):
    rng = np.random.default_rng(1)
    edges = [
        (f"g{g}", f"p{p}") for p in range(24) for g in rng.choice(200, 8, replace=False)
    ]
    edges += [(f"p{p}", f"t{p % 5}") for p in range(24)] + [
        (f"t{t}", "y") for t in range(5)
    ]
    assert ranking(gffn.from_edges(edges, key=key), "p7", key).index[0] == "p7"


def test_drugcell(key, float32, data):
    edges = gffn.read_edges(data / "drugcell" / "drugcell_ont.txt", reverse=True)
    net = gffn.from_edges(edges, key=key)
    graph, (root,) = net.graph, net.outputs
    # The root's largest child that reads only genes.
    leaves = [term for term in graph.layers()[0] if root in graph.successors(term)]
    pathway = max(leaves, key=lambda term: len(graph.predecessors(term)))
    assert ranking(net, pathway, key).index[0] == pathway
