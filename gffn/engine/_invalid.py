"""What `jax.debug_nans` and `jax.debug_infs` report of a sweep."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Array

from ._call import Call
from .members import MemberRoute


def check_results(
    call: Call, results: list[Array], run: Callable[[Call], list[Array]]
) -> None:
    """Raises the error that the options ask for. `run` sweeps the same operands again."""
    for what, is_invalid in ("nan", np.isnan), ("inf", np.isinf):
        is_wanted = getattr(jax.config, f"jax_debug_{what}s")
        if is_wanted and any(
            is_invalid(np.asarray(result)).any() for result in results
        ):
            raise FloatingPointError(
                f"invalid value ({what}) encountered in {_place(call, run, is_invalid)}"
            )


def _place(call: Call, run: Callable[[Call], list[Array]], is_invalid: Callable) -> str:
    if isinstance(call.route, MemberRoute):
        return "a population"
    if call.sweep in ("direct", "backprop"):
        return "a derivative of a network"
    if call.sweep == "knockout":
        return "the knock-outs of a network"
    circuit = call.route.circuit
    # Rows are sorted by level, so the first invalid one did not inherit its value.
    rows = np.flatnonzero(np.append(call.route.needed, True)[circuit.atom_of_row])
    [values] = run(
        replace(call, route=replace(call.route, exits=rows), sweep="forward")
    )
    invalid = rows[is_invalid(values).reshape(-1, len(rows)).any(0)]
    if not len(invalid):
        return "the argument of a transfer function of a network"
    if invalid[0] < circuit.n_input_rows:
        return "the input of a network"
    vertex = circuit.atoms.vertex_of[circuit.atom_of_row[invalid[0]]]
    return f"node {call.route.blueprint.graph.names[vertex]!r} of a network"
