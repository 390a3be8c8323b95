"""`fit` for a population: stacks of members where that changes nothing, else one by one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray
lazy from tqdm import tqdm

from ..graph import Indices, Ragged
from ..neurons import evolve
from ..parameters import join
from ..population import Population, Stack, blaming_member
from ._examples import Examples
from ._job import Job
from ._levenberg_marquardt import LevenbergMarquardt
from ._loop import QUIET_SECONDS
from ._objective import partition
from ._precision import widened
from ._protocol import protocol_of
from ._result import FitResult, History, Stop
from ._scores import Watch
from ._stack import StackJob
from ._task import Task

type Data = tuple[Task, Examples | None]


class MemberStates(eqx.Module):
    """The optimiser's states, one for each stack or else for each member."""

    states: list[Any]
    stamp: bytes = eqx.field(static=True)
    is_stacked: bool = eqx.field(static=True)


class PopulationResult(FitResult):
    def __repr__(self) -> str:
        stops: Any = self.stop
        counts = [f"{stops.count(own):,} {own.name}" for own in dict.fromkeys(stops)]
        return f"FitResult({self.net!r}, stop: {', '.join(counts)})"


def is_by_member(population: Population, xs: Any) -> bool:
    """Whether the inputs, and then the targets and weights too, have a member axis."""
    if not eqx.is_array(xs):
        return False
    shapes = population.shared_inputs.input_shapes if population.shared_inputs else []
    shape = shapes[0] if len(shapes) == 1 else None
    return (
        xs.ndim - (len(shape) if shape and xs.shape[-len(shape) :] == shape else 1) == 2
    )


def of_member(population: Population, member: int | None, data: Sequence[Any]) -> Any:
    """A member's inputs, targets and weights."""
    if member is None or not is_by_member(population, data[0]):
        return data
    for own in data:
        if own is not None and not (
            eqx.is_array(own) and own.shape[:1] == (len(population),)
        ):
            raise ValueError(
                "If each member has its own inputs, then these, the targets and the "
                f"weights must be arrays whose first axis has length {len(population):,}, "
                f"but one has shape {np.shape(own)}."
            )
    return [own if own is None else np.asarray(own)[member] for own in data]


def _stacks(population: Population) -> list[Indices]:
    """Members are padded to the largest of their stack, so like sizes go together."""
    tables = population.roster.union.tables
    sizes = np.diff(tables.first_units) + np.diff(tables.first_edges)
    if sizes.max() * len(sizes) <= max(4 * sizes.sum(), 2**16):
        return [np.arange(len(sizes))]
    classes = np.unique(np.log2(sizes.max() // sizes) // 2, return_inverse=True)[1]
    stacks = Ragged.grouped(classes, np.arange(len(sizes)), 0)
    return [stacks[number] for number in range(len(stacks))]


@dataclass
class PopulationJob:
    job: Job
    read: Callable[..., Data]
    """For a member and its number."""
    alone: Callable[[Job], FitResult]
    optimizer: Any
    batch_size: int | None
    key: PRNGKeyArray | None
    has_penalty: bool
    has_own_data: bool

    def _data(self) -> list[Data] | None:
        """Each member's, unless an option or the optimiser must see a member as a network."""
        job, population = self.job, self.job.model
        if (
            isinstance(self.optimizer, LevenbergMarquardt)
            or self.has_penalty
            or job.watch != Watch({}, None, None)
            or job.mesh is not None
        ):
            return None
        # Data is read once for all members whose inputs and outputs have the same names.
        interface_of = population.roster.structures.interface_of()
        firsts = np.unique(interface_of, return_index=True)[1].tolist()
        models = [*map(population.__getitem__, firsts)]
        if not (params := widened(partition(models[0])[0])).params:
            return None
        protocol = protocol_of(self.optimizer, params, False)
        if protocol.is_by_node or protocol.has(optax.MaskedState):
            return None
        if self.has_own_data:
            data = [self.read(models[own], i) for i, own in enumerate(interface_of)]
        else:
            found = [*map(self.read, models, firsts, strict=True)]
            found = [
                found[0] if eqx.tree_equal(own, found[0]) else own for own in found
            ]
            data = [*map(found.__getitem__, interface_of)]
        (first, held_out), tasks = (
            data[0],
            {id(task): task for task, _ in data}.values(),
        )
        if first.examples.is_stored or (held_out is not None and held_out.is_stored):
            return None
        return (
            data if all(eqx.tree_equal(own[1:], first[1:]) for own in tasks) else None
        )

    def _states(self, count: int, is_stacked: bool) -> list[Any]:
        state, stamp = self.job.state, self.job.model.roster.stamp
        if state is None:
            return [None] * count
        if not isinstance(state, MemberStates) or (state.stamp, state.is_stacked) != (
            stamp,
            is_stacked,
        ):
            raise ValueError(
                "`state` does not come from this population, with this optimiser and these "
                "options."
            )
        return state.states

    def _stacked(self, data: list[Data], on_epochs: Callable) -> FitResult:
        population, stacks = self.job.model, _stacks(self.job.model)
        params = {name: np.array(own) for name, own in population.params.items()}
        train = StackJob(self.job, self.optimizer, self.batch_size, self.key, on_epochs)
        histories, stops, states = {}, {}, self._states(len(stacks), True).copy()
        for number, members in enumerate(stacks):
            if Stop.INTERRUPTED in stops.values():
                break
            stack = Stack(population, members)
            found: Any = train(
                stack.members, [*map(data.__getitem__, members)], states[number]
            )
            stack.put(found.net.params, params)
            states[number] = found.state
            histories.update(zip(members.tolist(), found.history, strict=True))
            stops.update(zip(members.tolist(), found.stop, strict=True))
        trained = evolve(population, params=jax.device_put(params))
        return self._result(trained, histories, stops, states, True)

    def _one_by_one(self, on_epochs: Callable) -> FitResult:
        job, population = self.job, self.job.model
        members, limits = [*population], job.limits._replace(progress=False)
        histories, stops, states = {}, {}, self._states(len(members), False).copy()
        for number, net in enumerate(members):
            if Stop.INTERRUPTED in stops.values():
                break
            histories[number], stops[number] = History(np.zeros(0)), Stop.CONVERGED
            if net.params:
                read = partial(self.read, member=number)
                own = replace(
                    job, model=net, read=read, state=states[number], limits=limits
                )
                with blaming_member(population.labels[number]):
                    found = self.alone(own)
                members[number], states[number] = found.net, found.state
                histories[number], stops[number] = found.history, found.stop
            on_epochs(limits.epochs)
        values = join([net.expanded().values for net in members], population.dtype)
        leaves = population.roster.of_full(values, population.dtype)
        trained = evolve(population, params=leaves.params)
        return self._result(trained, histories, stops, states, False)

    def _result(
        self,
        population: Population,
        histories: dict[int, History],
        stops: dict[int, Stop],
        states: list[Any],
        is_stacked: bool,
    ) -> FitResult:
        """A member that is missing had not started when training was interrupted."""
        members, empty = range(len(population)), History(np.zeros(0))
        found: Any = (
            tuple(histories.get(own, empty) for own in members),
            MemberStates(states, population.roster.stamp, is_stacked),
            tuple(stops.get(own, Stop.INTERRUPTED) for own in members),
        )
        return PopulationResult(population, *found)

    def run(self) -> FitResult:
        data, limits, count = self._data(), self.job.limits, len(self.job.model)
        with ExitStack() as bars:

            @cache  # made after the first round, whose time goes into compiling
            def bar() -> tqdm:
                own = {"delay": QUIET_SECONDS, "disable": not limits.progress}
                return bars.enter_context(
                    tqdm(total=limits.epochs * count, unit="epoch", **own)
                )

            if data is None:
                return self._one_by_one(lambda epochs: bar().update(epochs))
            return self._stacked(data, lambda epochs: bar().update(epochs))
