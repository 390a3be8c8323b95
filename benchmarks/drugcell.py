"""A training step's gradient of DrugCell, with normalisation and heads, against PyTorch.

Needs `GFFN_DATA`. Both libraries get the same weights, and their results are compared.
"""

from functools import partial

import numpy as np

from . import command, ontology
from .processes import installed
from .timing import in_turns, ratio, table
from .workloads import drugcell

STEPS = {
    "gffn": (ontology.in_gffn, ontology.numbers_of_gffn),
    "torch": (ontology.in_torch, ontology.numbers_of_torch),
}


def main() -> None:
    options = command.parser(__doc__, batch=256, peers=["torch"]).parse_args()
    model = ontology.model_of(drugcell(), options.batch)
    with installed(["gffn", *options.peers]) as processes:
        found = {
            name: process.prepare(partial(STEPS[name][0], model), STEPS[name][1])
            for name, process in processes.items()
        }
        times = in_turns(*(ready.burst for ready in found.values()), budget=2)
    rows = []
    for (name, ready), time in zip(found.items(), times, strict=True):
        errors = [
            float(np.linalg.norm(own - ours) / np.linalg.norm(ours))
            for own, ours in zip(ready.checked, found["gffn"].checked, strict=True)
        ]
        rows.append([name, time * 1e3, ratio(time, times[0]), ready.start, *errors])
    header = ["Library", "ms", "Against gffn", "Ready in, s"]
    print(table([*header, "Gradient differs by", "Statistics differ by"], rows))


if __name__ == "__main__":
    main()
