"""Jacobians, sensitivities, attributions and curvature, from the engine's sweeps."""

from ._attribute import attribute as attribute
from ._check import check_neuron as check_neuron
from ._cost import cost as cost
from ._gauss_newton import gauss_newton as gauss_newton
from ._gauss_newton import gauss_newton_diagonal as gauss_newton_diagonal
from ._gauss_newton import gauss_newton_product as gauss_newton_product
from ._jacobian import jacobian as jacobian
from ._jacobian import jacobian_method as jacobian_method
from ._jacobian import sensitivities as sensitivities
from ._kernels import gradient_norms as gradient_norms
from ._kernels import ntk as ntk
from ._laplacian import laplacian as laplacian
from ._memory import chunk_size as chunk_size
from ._memory import map_chunks as map_chunks
from ._memory import sum_chunks as sum_chunks
from ._problem import exact_products as exact_products
from ._rules import jvp as jvp
from ._rules import vjp as vjp
