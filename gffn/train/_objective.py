"""A model with its loss and its penalty, as a function of the trainable parameters."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from ..engine import fingerprint
from ..network import Network, Padded, looks_at_batch, statistics_of
from ..neurons import evolve
from ..population import Population
from ._examples import Examples
from ._losses import Loss, Outputs, is_built_in, mean_loss
from ._mesh import divisible
from ._precision import cast, cast_like, widened
from ._programs import Traced, for_tracing

type Penalty = Callable[[Any], Any]
type Statistics = dict[str, Array] | None
"""The frozen leaves that `on_batch` moves, if there are any."""


def _is_packed(part: object) -> bool:
    return isinstance(part, Network | Padded | Population)


def partition(model: Any) -> tuple[Any, Any]:
    """The trainable arrays and the rest. No optimiser sees a frozen value."""

    def mask(part: Any) -> Any:
        if not _is_packed(part):
            return eqx.is_inexact_array(part)
        nothing = jax.tree.map(lambda _: False, part)
        return evolve(nothing, params=dict.fromkeys(part.params, True))

    return eqx.partition(model, jax.tree.map(mask, model, is_leaf=_is_packed))


def require_parameters(model: Any) -> None:
    if not any(leaf.size for leaf in jax.tree.leaves(partition(model)[0])):
        raise ValueError(
            "The network has no trainable parameters. Unfreeze some; and in a module, "
            "only floating-point arrays are parameters, as in `jnp.array(1.0)`."
        )


def predict(model: Any, xs: Array, key: PRNGKeyArray | None) -> Outputs:
    """Any model but a network is called on one example, as is usual in Equinox."""
    if isinstance(model, Network | Padded):
        return model(xs, key=key)
    if key is None or "key" not in inspect.signature(model.__call__).parameters:
        outputs = jax.vmap(lambda x: model(x))(xs)
    else:
        outputs = jax.vmap(lambda x, key: model(x, key=key))(xs, jr.split(key, len(xs)))
    return outputs.reshape(len(xs), -1)


def normalises(model: Any) -> bool:
    """Whether training takes statistics from each batch, which must then be just itself."""
    return isinstance(model, Network) and looks_at_batch(model)


def with_statistics(model: Any, statistics: Statistics) -> Any:
    if statistics is None:
        return model
    return evolve(
        model, frozen=model.frozen | cast_like(statistics_of(model), statistics)
    )


class Terms(NamedTuple):
    loss: Loss
    penalty: Penalty | None = None


class Objective(eqx.Module):
    rest: Any
    output_weights: Float[Array, " _"] | None
    terms: Traced[Terms] = eqx.field(static=True)
    dtypes: tuple[Any, ...] = eqx.field(static=True)
    """Those in which the user keeps the parameters."""
    mesh: Mesh | None = eqx.field(static=True)

    @property
    def is_sum(self) -> bool:
        """Whether each example's outputs are known to add a term of their own."""
        return is_built_in(self.terms.value.loss)

    @property
    def can_split(self) -> bool:
        """Whether a batch may be taken in parts, or filled up with rows of weight 0."""
        return self.is_sum and not normalises(self.rest)

    def at(self, statistics: Statistics) -> Self:
        return replace(self, rest=with_statistics(self.rest, statistics))

    def cleared(self, params: Any) -> Any:
        """With zeros in any padding, where an optimiser may have divided 0 by 0."""
        return self.rest.cleared(params) if isinstance(self.rest, Padded) else params

    def _model(self, params: Any) -> Any:
        if not _is_packed(self.rest):  # it may rely on its own dtypes
            params = cast(self.dtypes, params)
        return eqx.combine(params, self.rest)

    def loss(self, outputs: Outputs, batch: Examples) -> Float[Array, ""]:
        return mean_loss(self.terms.value.loss, outputs, batch, self.output_weights)

    def __call__(
        self, params: Any, batch: Examples, key: PRNGKeyArray | None
    ) -> Float[Array, ""]:
        """What training minimises."""
        return self.and_statistics(params, batch, key)[0]

    def and_statistics(
        self, params: Any, batch: Examples, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Statistics]:
        model, penalty = self._model(params), self.terms.value.penalty
        if normalises(model):
            batch = jax.tree.map(lambda array: array[: batch.count], batch)
            outputs, moved = model.on_batch(batch.xs, key)
            loss, statistics = self.loss(outputs, batch), statistics_of(moved)
        else:
            loss, statistics = self.loss(predict(model, batch.xs, key), batch), None
        if penalty is None:
            return loss, statistics
        if shape := jnp.shape(extra := penalty(model)):
            raise ValueError(f"`penalty` must return a scalar, but gave shape {shape}.")
        return loss + jnp.asarray(extra, loss.dtype), statistics

    def outputs(self, params: Any, xs: Array) -> Outputs:
        """Those without dropout, of the parameters as they would be returned."""
        stored = jax.lax.optimization_barrier(cast(self.dtypes, params))
        model = eqx.nn.inference_mode(self._model(cast_like(params, stored)), True)
        return predict(model, xs, None)

    def held_out(self, params: Any, examples: Examples) -> Float[Array, ""]:
        """The loss of those outputs, without the penalty."""
        return self.loss(self.outputs(params, examples.xs), examples)

    def traced(
        self,
        params: Any,
        examples: Examples,
        sizes: Iterable[int],
        key: PRNGKeyArray | None,
        validation: Examples | None,
    ) -> Self:
        """One that is known by what the user's functions do on batches of `sizes`."""
        terms = self.terms.value
        if self.is_sum and _is_packed(self.rest) and terms.penalty is None:
            return self

        def uses(arrays: Self, params: Any, examples: Any, key: Any, held: Any) -> Any:
            own, results = eqx.combine(arrays, others), []
            for size in sorted({*sizes}):
                rows = jnp.zeros(divisible(size, self.mesh), int)
                batch = jax.tree.map(lambda array, rows=rows: array[rows], examples)
                batch = replace(batch, count=size)
                results.append(jax.value_and_grad(own)(widened(params), batch, key))
            return results, held and own.held_out(widened(params), held)

        with for_tracing((self, params)) as (objective, params):
            arrays, others = eqx.partition(objective, eqx.is_array)
            jaxpr = jax.make_jaxpr(uses)(arrays, params, examples, key, validation)
        return replace(self, terms=Traced(terms, (self.is_sum, fingerprint(jaxpr))))
