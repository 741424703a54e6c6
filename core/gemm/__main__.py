"""Where the `gemm` command starts. It imports nothing slow until it can catch a Ctrl-C."""

import signal
import sys


def main() -> None:
    try:
        import gemm.cli
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    gemm.cli.main()


if __name__ == "__main__":
    main()
