"""Fused, memory-lean DenseNet layers for PyTorch."""

from .errors import BackendWarning, CheckpointError, InputError, SlowPathWarning
from .functional import bn_relu_conv
from .kernels import backend_for, use_backend
from .models import (
    DenseNet,
    densenet121,
    densenet161,
    densenet169,
    densenet201,
    densenet264,
    densenet_cifar,
)
from .modules import BNReLUConv, DenseBlock, DenseLayer, Transition
from .weights import load_weights
