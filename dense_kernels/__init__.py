"""Fused, memory-lean DenseNet layers for PyTorch."""

from .concat_buffer import ConcatBuffer
from .convert.explaining import explain
from .convert.freezing import freeze
from .convert.fusing import fuse, unfuse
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
from .profiling import MemoryProfile, MemoryUsage, profile_memory
from .weights import load_weights

__version__ = "0.2.0"

__all__ = [
    "BNReLUConv",
    "BackendWarning",
    "CheckpointError",
    "ConcatBuffer",
    "DenseBlock",
    "DenseLayer",
    "DenseNet",
    "InputError",
    "MemoryProfile",
    "MemoryUsage",
    "SlowPathWarning",
    "Transition",
    "backend_for",
    "bn_relu_conv",
    "densenet121",
    "densenet161",
    "densenet169",
    "densenet201",
    "densenet264",
    "densenet_cifar",
    "explain",
    "freeze",
    "fuse",
    "load_weights",
    "profile_memory",
    "unfuse",
    "use_backend",
]
