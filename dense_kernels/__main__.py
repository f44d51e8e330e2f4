"""The `dense-kernels` command."""

import sys

from .extras import require


def main() -> None:
    try:
        cli = require("dense_kernels.tools.cli", "cli")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}")
    sys.exit(cli.run())


if __name__ == "__main__":
    main()
