"""Compile any acyclic graph of neurons into a fast, differentiable JAX function."""

from .builders import add_heads as add_heads
from .builders import free as free
from .builders import from_edges as from_edges
from .builders import init_from_data as init_from_data
from .builders import mlp as mlp
from .builders import refine as refine
from .builders import share as share
from .builders import unroll as unroll
from .derivatives import attribute as attribute
from .derivatives import check_neuron as check_neuron
from .derivatives import cost as cost
from .derivatives import gauss_newton as gauss_newton
from .derivatives import gauss_newton_diagonal as gauss_newton_diagonal
from .derivatives import gauss_newton_product as gauss_newton_product
from .derivatives import gradient_norms as gradient_norms
from .derivatives import jacobian as jacobian
from .derivatives import jacobian_method as jacobian_method
from .derivatives import jvp as jvp
from .derivatives import laplacian as laplacian
from .derivatives import ntk as ntk
from .derivatives import sensitivities as sensitivities
from .derivatives import vjp as vjp
from .intake import between as between
from .intake import merge_repeated as merge_repeated
from .network import Network as Network
from .network import NodeValues as NodeValues
from .neurons import RBF as RBF
from .neurons import AbstractEdgewiseNeuron as AbstractEdgewiseNeuron
from .neurons import AbstractGeneralNeuron as AbstractGeneralNeuron
from .neurons import AbstractRoutingNeuron as AbstractRoutingNeuron
from .neurons import Add as Add
from .neurons import AutodiffNeuron as AutodiffNeuron
from .neurons import Band as Band
from .neurons import Concatenate as Concatenate
from .neurons import DiagonalQuadratic as DiagonalQuadratic
from .neurons import GaussianBars as GaussianBars
from .neurons import HyperBF as HyperBF
from .neurons import Multiply as Multiply
from .neurons import NeatNeuron as NeatNeuron
from .neurons import Perceptron as Perceptron
from .neurons import PerEdge as PerEdge
from .neurons import PerUnit as PerUnit
from .neurons import Quadratic as Quadratic
from .neurons import RotatedWavelet as RotatedWavelet
from .neurons import Select as Select
from .neurons import Softmax as Softmax
from .neurons import Spline as Spline
from .neurons import Transfer as Transfer
from .neurons import VectorThreshold as VectorThreshold
from .neurons import Wavelet as Wavelet
from .population import Population as Population
lazy from .io import from_genomes as from_genomes
lazy from .io import from_networkx as from_networkx
lazy from .io import load as load
lazy from .io import read_edges as read_edges
lazy from .io import read_neat as read_neat
lazy from .io import read_wann as read_wann
lazy from .io import save as save
lazy from .io import to_networkx as to_networkx
lazy from .io import write_genomes as write_genomes
lazy from .io import write_neat as write_neat
lazy from .train import FitResult as FitResult
lazy from .train import History as History
lazy from .train import LevenbergMarquardt as LevenbergMarquardt
lazy from .train import Stop as Stop
lazy from .train import carry_state as carry_state
lazy from .train import edge_gradients as edge_gradients
lazy from .train import fit as fit
lazy from .train import group_lasso as group_lasso
lazy from .train import uncertainty as uncertainty
lazy from .viz import draw as draw
lazy from .viz import plot_edges as plot_edges
lazy from .viz import plot_history as plot_history
