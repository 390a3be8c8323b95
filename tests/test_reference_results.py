"""A quick part of the benchmarks against published results."""

import pytest

from benchmarks import nist, proben1


@pytest.mark.parametrize("name", ["BoxBOD", "MGH10"])
def test_nist_certified_values(data, name):
    problem = nist.read(data / "nist" / f"{name}.dat")
    for start in problem.starts:
        score = nist.solve(problem, start)
        assert score.parameter_digits >= 6
        assert score.error_digits >= 6


def test_proben1_cancer(data, float32):
    his = proben1.published(data / "proben1").loc["cancer1"]
    errors = proben1.errors(data / "proben1", "cancer1", seeds=10)
    assert errors.mean() <= his.test_sep_mean + his.test_sep_sd
