"""The `dense-kernels` command."""

import sys

import dense_kernels as dk

from .extras import require


def main() -> None:
    if sys.argv[1:] == ["--version"]:  # which needs no extra
        return print(f"dense-kernels {dk.__version__}")
    try:
        cli = require("dense_kernels.tools.cli", "cli")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}")
    sys.exit(cli.run())


if __name__ == "__main__":
    main()
