"""Turns text, chat messages, tool calls and images into token ids, and back."""
