"""What the compiler hands to the XLA back end."""

from dataclasses import dataclass, field

from ._padding import Turns
from ._sparse import pull_step
from ._steps import Step


@dataclass(eq=False)
class Stage:
    """Consecutive levels, computed by taking the same steps in each of some turns.

    A single turn is written in line, and more are a loop. Back-propagation takes the
    turns and the steps in reverse.
    """

    levels: range
    steps: list[Step]
    turns: Turns
    n_input_rows: int
    _pulls: dict[bool, list[Step | None]] = field(default_factory=dict)

    def pulls(self, to_inputs: bool) -> list[Step | None]:
        """For each step, the one that passes its cotangents on to its sources."""
        if to_inputs not in self._pulls:
            first_row = 0 if to_inputs else self.n_input_rows
            self._pulls[to_inputs] = [
                pull_step(step, first_row, self.turns) for step in self.steps
            ]
        return self._pulls[to_inputs]
