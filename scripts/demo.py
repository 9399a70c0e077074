"""Install trimtab and run `trimtab train demo`. Arguments are passed on, such as run.seed=1 or --restart."""

import sys

from environment import hand_over, python_with

if __name__ == "__main__":
    hand_over([python_with(), "-m", "trimtab", "train", "demo", *sys.argv[1:]])
