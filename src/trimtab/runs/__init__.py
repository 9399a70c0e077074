"""The run folder: its files, and the order of writes that lets a run survive a kill. Start at `folder.py`."""
