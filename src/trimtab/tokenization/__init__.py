"""Turns text, chat messages, tool calls and images into token ids, and back.

Start at `ChatTokenizer`. On top of it, `loss_masks.py` and `plain_text.py` make the samples of SFT and DPO, and
`multi_turn.py` makes those of an episode.
"""
