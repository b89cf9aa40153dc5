"""The `flcnn` command."""

import signal
import sys

from flcnn import _native


def main() -> None:
    # Python's SIGINT handler would not run until the command returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(sys.argv))


if __name__ == "__main__":
    main()
