"""What importing gffn does, and which of its rooms may import which."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import gffn

ROOT = Path(__file__).parents[1]


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_imports_point_down():
    run("import sys, importlinter.cli as c; sys.exit(c.lint_imports(no_cache=True))")


def test_importing_changes_no_setting_and_loads_only_what_equinox_does():
    run(
        """
import sys, equinox, jax
before, loaded = dict(jax.config.values), set(sys.modules)
import gffn
assert dict(jax.config.values) == before
added = {name.partition(".")[0] for name in sys.modules.keys() - loaded}
others = added - sys.stdlib_module_names - {"gffn", "jax", "llvmlite", "numpy"}
assert not others, others
assert callable(gffn.viz.html)
"""
    )


def test_a_missing_extra_gives_the_install_command():
    run(
        r"""
import sys, gffn, pytest
sys.modules.update(matplotlib=None, networkx=None)
net = gffn.Network({"x": 1}, {"y": (gffn.Add(), ["x"])})
with pytest.raises(ImportError, match=r"pip install 'gffn\[networkx\]'"):
    gffn.to_networkx(net)
with pytest.raises(ImportError, match="pip install matplotlib"):
    gffn.draw(net)
assert "<svg" in net._repr_html_()
"""
    )


def files_with(pattern):
    return [
        path.relative_to(ROOT).as_posix()
        for path in sorted((ROOT / "gffn").rglob("*.py"))
        if re.search(pattern, path.read_text("utf-8"))
    ]


def test_only_the_primitives_use_jaxs_interpreters_and_none_its_internals():
    assert files_with(r"jax(\.| import .*)interpreters") == [
        "gffn/engine/_primitive.py",
        "gffn/engine/native/cpu/_custom_call.py",
    ]
    assert not files_with(r"jax(\.| import .*)_src")


def test_every_function_of_a_network_says_so_when_it_gets_something_else():
    population = gffn.Population([gffn.mlp([1, 1], key=jax.random.key(0))])
    functions = [getattr(gffn, name) for name in dir(gffn) if name[0].islower()]
    checked = 0
    for function in filter(inspect.isfunction, functions):
        parameters = inspect.signature(function).parameters
        if "net" in parameters and function not in (gffn.fit, gffn.save):
            needed = [name for name, p in parameters.items() if p.default is p.empty]
            with pytest.raises(
                TypeError, match=r"`(gffn\.)?Network`|The arguments are"
            ):
                function(**dict.fromkeys(needed) | {"net": population})
            checked += 1
    assert checked > 20
