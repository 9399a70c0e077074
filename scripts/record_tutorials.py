"""Run the commands of the tutorials and guides, and write their real output into the pages.

Run this after changing a message that a page shows. All the pages together take about seven minutes on one core.
tests/docs/pages_support.py describes how a page marks its files, commands and output.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.docs.pages_support import PAGES, missing_config, run_page, write_output

if __name__ == "__main__":
    with_output = [page for page in PAGES if page != "README.md"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", metavar="PAGE", help=f"by default, all of: {' '.join(with_output)}")
    pages = parser.parse_args().pages or with_output
    if unknown := [page for page in pages if page not in with_output]:
        parser.error(f"{unknown[0]} is not one of {', '.join(with_output)}")

    for page in pages:
        if model := missing_config(page):
            print(f"Skipped {page}, because it needs the config.json of {model}.")
            continue
        print(f"Recording {page}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            write_output(page, run_page(page, Path(folder)))
