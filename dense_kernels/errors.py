"""What the package raises and warns."""


class InputError(ValueError, RuntimeError):
    """The input does not suit the module. Stock modules raise either base class."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read, or does not fit the model."""


class NoKernelError(RuntimeError):
    """A device has no fused kernel for this convolution. Nothing has been written."""


class LaunchError(NoKernelError):
    """A Triton kernel could not be compiled, or disagrees with the reference."""


class SlowPathWarning(UserWarning):
    """A dense block that is being trained runs module by module instead of fused."""


class BackendWarning(UserWarning):
    """The fast kernels are unusable here, so slower ones or the stock modules run."""
