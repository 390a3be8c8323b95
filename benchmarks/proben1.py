"""Prechelt's PROBEN1 "pivot" networks, trained with `fit`, beside his published errors.

Run `python -m benchmarks.proben1 [PROBLEM ...]`, with the files in `$GFFN_DATA/proben1`.
"""

import os
import sys
from pathlib import Path

import jax.random as jr
import numpy as np
import optax
import pandas as pd

import gffn

from .timing import table

Part = tuple[np.ndarray, np.ndarray]


def read(path: Path) -> list[Part]:
    """The training, validation and test examples."""
    lines = path.read_text().splitlines()
    bool_in, real_in, _, _, *counts = (int(line.split("=")[1]) for line in lines[:7])
    parts = np.split(np.loadtxt(lines[7:]), np.cumsum(counts[:2]))
    return [
        (part[:, : bool_in + real_in], part[:, bool_in + real_in :]) for part in parts
    ]


def published(folder: Path) -> pd.DataFrame:
    results = pd.read_csv(folder / "prechelt_results.csv", index_col="problem")
    return results[results.architecture == "pivot"]


def errors(folder: Path, problem: str, seeds: int) -> np.ndarray:
    """For each seed, 100 times the mean squared test error at the best validation error."""
    training, validation, (xs, ys) = read(folder / f"{problem}.dt")
    pivot = published(folder).loc[problem]
    first, second = map(int, pivot.hidden.split("+"))

    def error(seed: int) -> float:
        net = gffn.Network(
            inputs={"x": xs.shape[1]},
            nodes={
                "h1": (gffn.Perceptron(first, "softsign"), ["x"]),
                "h2": (gffn.Perceptron(second, "softsign"), ["x", "h1"]),
                "y": (gffn.Perceptron(ys.shape[1], "identity"), ["x", "h1", "h2"]),
            },
            key=jr.key(seed),
        )
        assert len(net.flat_params()) == pivot.weights
        result = gffn.fit(
            net,
            *training,
            optimizer=optax.rprop(0.01),
            epochs=3000,
            validation=validation,
            patience=300,
            progress=False,
        )
        return 100 * float(((result.net(xs) - ys) ** 2).mean())

    return np.array([error(seed) for seed in range(seeds)])


def main() -> None:
    folder, rows = Path(os.environ["GFFN_DATA"], "proben1"), []
    for problem in sys.argv[1:] or published(folder).index:
        own, his = errors(folder, problem, 10), published(folder).loc[problem]
        rows.append(
            [
                problem,
                his.hidden,
                int(his.weights),
                f"{own.mean():.2f} ± {own.std(ddof=1):.2f}",
                f"{his.test_sep_mean:.2f} ± {his.test_sep_sd:.2f}",
            ]
        )
    print(
        table(["Problem", "Hidden", "Weights", "gffn, 10 runs", "Prechelt, 60"], rows)
    )


if __name__ == "__main__":
    main()
