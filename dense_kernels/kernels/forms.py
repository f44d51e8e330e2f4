"""Tells, in C++, whether many tensors still have the form that they had."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards


def same_forms(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of as many distinct tensors, for these types, dtypes, devices, shapes and strides.

    It also fails if `requires_grad`, autocast or inference mode has changed. It holds no tensor.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
