"""`python run.py ARGS` is `horseshoe train ARGS`."""

import sys

from framework.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
