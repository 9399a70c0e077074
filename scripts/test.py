"""Install trimtab and run the quick tests. Arguments go to pytest: `-m slow` runs the rest."""

import os
import sys

from environment import ROOT, hand_over, python_with

if __name__ == "__main__":
    os.chdir(ROOT)
    options = ["-q", "-n", "2", "--dist", "loadgroup", "-m", "not slow"]  # Tests that share a cluster are a group.
    hand_over([python_with("[dev]"), "-m", "pytest", *options, *sys.argv[1:]])
