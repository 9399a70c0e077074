"""Reward functions: built in, the user's own, and those written for TRL or verl."""
