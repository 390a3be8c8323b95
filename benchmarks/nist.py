"""Levenberg-Marquardt on NIST's nonlinear regression problems, from both starts.

Run `python -m benchmarks.nist`, with the `.dat` files in `$GFFN_DATA/nist`.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.numpy import arctan, cos, exp, pi, polyval, r_, sin

import gffn

from .timing import table


def _saturation(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _enso(b, x):
    waves = [(12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])]
    return b[0] + sum(
        c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period)
        for period, c, s in waves
    )


def _gauss(b, x):
    peaks = sum(b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + peaks


def _lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(b, x):
    above, below = b[: len(b) // 2 + 1], r_[1.0, b[len(b) // 2 + 1 :]]
    return polyval(above[::-1], x) / polyval(below[::-1], x)


MODELS: dict[str, Callable] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


class Formula(eqx.Module):
    b: jax.Array
    function: Callable = eqx.field(static=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.function(self.b, x)


class Problem(NamedTuple):
    name: str
    xs: np.ndarray
    ys: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray


def read(path: Path) -> Problem:
    lines = path.read_text().splitlines()
    rows = [line.split("=")[1] for line in lines if re.match(r"\s*b\d+ *=", line)]
    *starts, certified, deviations = np.loadtxt(rows).T
    data = np.loadtxt(lines[60:])
    ys = np.log(data[:, 0]) if path.stem == "Nelson" else data[:, 0]
    return Problem(path.stem, data[:, 1:], ys, np.array(starts), certified, deviations)


def digits(actual: jax.Array, certified: np.ndarray) -> float:
    """The fewest correct digits in any entry; NIST certifies 11."""
    error = np.abs(np.asarray(actual) / certified - 1).max()
    return float(-np.log10(np.clip(np.nan_to_num(error, nan=1), 1e-11, 1)))


class Score(NamedTuple):
    steps: int
    parameter_digits: float
    error_digits: float


def solve(problem: Problem, start: np.ndarray) -> Score:
    neuron = gffn.AutodiffNeuron(Formula(start, MODELS[problem.name]))
    net = gffn.Network({"x": problem.xs.shape[1]}, {"y": (neuron, ["x"])})
    data = problem.xs, problem.ys
    result = gffn.fit(net, *data, optimizer=gffn.LevenbergMarquardt(), epochs=2000)
    errors = gffn.uncertainty(result.net, *data).standard_errors
    return Score(
        len(result.history),
        digits(result.net.flat_params(), problem.certified),
        digits(errors, problem.deviations),
    )


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    paths = sorted(Path(os.environ["GFFN_DATA"], "nist").glob("*.dat"))
    scores = {p.name: [solve(p, start) for start in p.starts] for p in map(read, paths)}
    header = ["Problem", "Steps", "Digits of parameters", "Digits of standard errors"]
    rows = [
        [
            name,
            *(f"{round(a, 1):,}; {round(b, 1):,}" for a, b in zip(*own, strict=True)),
        ]
        for name, own in scores.items()
    ]
    print(table(header, rows))
    reached = [score.parameter_digits >= 6 for own in scores.values() for score in own]
    print(
        f"\n{sum(reached)} of {len(reached)} starts reach 6 digits in every parameter."
    )


if __name__ == "__main__":
    main()
