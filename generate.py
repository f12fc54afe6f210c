"""`python generate.py PROMPT` is `minimoe generate PROMPT`."""

import sys

from minimoe.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["generate", *sys.argv[1:]]))
