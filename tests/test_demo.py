"""`python -m gffn`."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gffn
from gffn import __main__ as demo

pytestmark = pytest.mark.usefixtures("float32")


def losses(output, name):
    (pair,) = re.findall(rf"{name} +(\S+) -> (\S+)", output)
    return tuple(map(float, pair))


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "edges.txt").write_text(text)
        return str(tmp_path / "edges.txt")

    return write


def test_the_embedded_example_runs_as_a_program(tmp_path):
    command = [sys.executable, "-W", "error", "-m", "gffn"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "Plan for" in output
    assert output.count(" ok\n") == 4
    before, after = losses(output, "held out")
    assert after < before / 20


def test_drugcell_trains_on_a_target_that_is_called_synthetic(data, capsys):
    demo.main([str(data / "drugcell" / "drugcell_ont.txt"), "--reverse"])
    output = capsys.readouterr().out
    assert "3,008 inputs, 2,086 nodes, 1 output" in output
    assert "synthetic" in output
    before, after = losses(output, "training")
    assert after < before / 2


def test_the_reference_does_not_grow_with_depth(key):
    def n_equations(depth):
        net = gffn.from_edges([(i, i + 1) for i in range(depth)], key=key)
        program = jax.make_jaxpr(lambda w, x: demo._reference(net.graph, w, x))
        return len(program(net.flat_params(), jnp.ones((2, 1))).eqns)

    assert n_equations(2000) == n_equations(20)


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_rule_fails_the_check(factor, write, monkeypatch, capsys):
    def wrong_jvp(*arguments):
        y, y_dot = gffn.jvp(*arguments)
        return y, factor * y_dot

    monkeypatch.setattr(demo, "jvp", wrong_jvp)
    with pytest.raises(SystemExit, match=r"failed for: direct method\.$"):
        demo.main([write("a h\nb h\nh y\na y\nh z\n")])
    assert "Training" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x a\na b\nb a\nb y\n", "cycle"),
        ("", "empty"),
        ("a b\na b\n", "more than once"),
    ],
)
def test_a_bad_file_gives_one_line(text, cause, write):
    with pytest.raises(SystemExit, match=rf"^gffn: [^\n]*{cause}[^\n]*$"):
        demo.main([write(text), "--no-header"])


def test_bad_arguments_give_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"absent\.csv"):
        demo.main([str(tmp_path / "absent.csv")])
    with pytest.raises(SystemExit, match="needs a file"):
        demo.main(["--reverse"])


@pytest.mark.parametrize(
    ("text", "advice", "flags", "edges"),
    [
        (
            "0,1,1\n0,0,1\n0,0,0\n",
            "--format matrix",
            ["--format", "matrix"],
            "01 02 12",
        ),
        ("a\tpp\th\ty\n", "--format sif", ["--format", "sif"], "ah ay"),
        ("u,v\na,h\n", "--header", ["--header"], "ah"),
        ("u,v\na,h\n", "--no-header", ["--no-header"], "uv ah"),
        ("u,v\na,h\n", "--titles SOURCE TARGET", ["--titles", "v", "u"], "ha"),
        ("u,v\na,h\nh,y\n", "--skip 1", ["--skip", "1", "--reverse"], "ha yh"),
        ("a:h\nh:y\n", "--separator", ["--separator", ":"], "ah hy"),
        (
            "a\th\t1,234\n",
            "--decimal ,",
            ["--decimal", ",", "--separator", r"\t"],
            "ah",
        ),
        ("from,to\né,h\n", "--encoding", ["--encoding", "cp1252"], "éh"),
        ("from,to\na,h\na,h\n", "--merge-repeated", ["--merge-repeated"], "ah"),
    ],
)
def test_each_option_that_an_error_advises_is_a_flag(
    text, advice, flags, edges, tmp_path, monkeypatch
):
    path, built = tmp_path / "edges.txt", []
    path.write_text(text, "cp1252")
    with pytest.raises(SystemExit, match=f"`{advice}`"):
        demo.main([str(path)])

    def stop_at(edges, key):
        built.extend(edges["source"] + edges["target"])
        sys.exit()

    monkeypatch.setattr(demo, "from_edges", stop_at)
    with pytest.raises(SystemExit):
        demo.main([str(path), *flags])
    assert built == edges.split()
