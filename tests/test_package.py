"""What importing gffn does, and which of its rooms may import which."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_imports_point_down():
    run("import sys, importlinter.cli as c; sys.exit(c.lint_imports(no_cache=True))")


def test_importing_changes_no_setting_and_loads_no_extra():
    run(
        """
import sys, equinox, jax, optax
before, loaded = dict(jax.config.values), set(sys.modules)
import gffn
assert dict(jax.config.values) == before
heavy = {"pandas", "matplotlib", "networkx", "tqdm"} & (set(sys.modules) - loaded)
assert not heavy, heavy
"""
    )


def test_one_file_uses_jaxs_interpreters_and_none_its_internals():
    sources = {
        path.name: path.read_text("utf-8") for path in (ROOT / "gffn").rglob("_*.py")
    }
    assert [name for name, text in sources.items() if "jax.interpreters" in text] == [
        "_primitive.py"
    ]
    assert not [name for name, text in sources.items() if "jax._src" in text]
