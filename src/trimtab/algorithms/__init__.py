"""How a batch becomes updates. Mathematics lives in pure functions."""
