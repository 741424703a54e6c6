"""Where the `gemm` command starts. It is outside the package, to be in place while that is imported."""

import signal
import sys


def main() -> None:
    try:
        import gemm.cli
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    gemm.cli.main()
