"""The parts of `trimtab sweep`, which `commands/sweep.py` puts together. docs/sweeps.md describes what it does.

`grid.py` turns the flags into recipes, and `folder.py` gives each a run folder. `check.py` plans a run, `devices.py`
decides when and where it starts, and `process.py` runs it in a child process, which answers with `messages.py`.
`table.py` reads the results from the folder alone, `stats.py` tests them, and `format.py` words them.
"""
