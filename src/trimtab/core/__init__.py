"""The records, protocols, errors and formatting that every layer shares. Start at `records.py` and `protocols.py`."""
