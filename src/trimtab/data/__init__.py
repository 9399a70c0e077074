"""Reads the user's rows from files, the Hugging Face Hub or Python. A row is one record of the user's data.

`sources.py` opens the tables that a recipe names, with a reader from `readers/`. `rows.py` parses each row for RL, SFT
or DPO. `index.py` keeps where the usable rows are, and `splits.py` divides them into training and held-out rows.
"""
