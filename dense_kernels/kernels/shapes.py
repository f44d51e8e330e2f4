"""Kernels that compute nothing, so that the schedule alone gives a compiler its shapes."""

from .reference import ReferenceKernels


class ShapeKernels(ReferenceKernels):
    def _skip(self, *args: object, **kwargs: object) -> None:
        pass

    append = export = moments = conv = conv_backward = enter = enter_backward = _skip
    pool = pool_backward = settle = _skip
