"""A rank that rank 0 starts. Its arguments are its number and the descriptor of its link."""

import sys

from rimuru.engine.ranks.follower import run_as_child

if __name__ == "__main__":
    run_as_child(*map(int, sys.argv[1:]))
