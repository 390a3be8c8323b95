"""Compile any acyclic graph of neurons into a fast, differentiable JAX function."""

# TEMPORARY, until the rooms are complete.
from .derivatives import *  # noqa: F403
from .derivatives import jvp as jvp
from .derivatives import vjp as vjp
from .io import *  # noqa: F403
from .network import Network as Network
from .network import NodeValues as NodeValues
from .network import carry_state as carry_state
from .network import check_neuron as check_neuron
from .network import free as free
from .network import from_edges as from_edges
from .network import init_from_data as init_from_data
from .network import mlp as mlp
from .network import share as share
from .neurons import *  # noqa: F403
from .neurons import RBF as RBF
from .neurons import AbstractEdgewiseNeuron as AbstractEdgewiseNeuron
from .neurons import AbstractGeneralNeuron as AbstractGeneralNeuron
from .neurons import AbstractRoutingNeuron as AbstractRoutingNeuron
from .neurons import Add as Add
from .neurons import AutodiffNeuron as AutodiffNeuron
from .neurons import Concatenate as Concatenate
from .neurons import DiagonalQuadratic as DiagonalQuadratic
from .neurons import GaussianBars as GaussianBars
from .neurons import HyperBF as HyperBF
from .neurons import Multiply as Multiply
from .neurons import Perceptron as Perceptron
from .neurons import PerEdge as PerEdge
from .neurons import PerUnit as PerUnit
from .neurons import Quadratic as Quadratic
from .neurons import RotatedWavelet as RotatedWavelet
from .neurons import Select as Select
from .neurons import Softmax as Softmax
from .neurons import Transfer as Transfer
from .neurons import VectorThreshold as VectorThreshold
from .neurons import Wavelet as Wavelet
from .train import *  # noqa: F403
from .viz import *  # noqa: F403
