"""Install trimtab and run the quick tests. Arguments go to pytest: `-m slow` runs the rest."""

import os
import sys

from environment import ROOT, hand_over, python_with

if __name__ == "__main__":
    os.chdir(ROOT)
    hand_over([python_with("[dev]"), "-m", "pytest", "-q", "-n", "2", "-m", "not slow", *sys.argv[1:]])
