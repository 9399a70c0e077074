"""Rewards: the built-in ones, the user's own functions, and functions written for TRL, verl and other trainers.

Start at `scorer.py`, which sums a recipe's rewards, and `reward.py`, which runs one of them. Exported jobs carry this
package in a zip, so it has no subpackages.
"""
