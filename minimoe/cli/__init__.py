"""The `minimoe` command."""

import os
import sys
from collections.abc import Sequence

from minimoe.cli.arguments import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = parse(argv)
    try:
        from minimoe.cli.commands import run  # after parsing, so that --help is quick

        return run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        if args.traceback:
            raise
        print(f"minimoe: error: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
