"""Install trimtab and run the quick tests. Other arguments go to pytest: `-m slow` runs the rest."""

import argparse
import os

from environment import ROOT, hand_over, python_with, python_with_versions

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--versions",
        choices=["tested", "lowest", "newest"],
        default="tested",
        help="the library versions: those in constraints.txt, or the lowest or newest that pyproject.toml admits",
    )
    arguments, pytest_arguments = parser.parse_known_args()
    os.chdir(ROOT)
    python = python_with("[dev]") if arguments.versions == "tested" else python_with_versions(arguments.versions)
    options = ["-q", "-n", "2", "--dist", "loadgroup", "-m", "not slow"]  # Tests that share a cluster are a group.
    hand_over([python, "-m", "pytest", *options, *pytest_arguments])
