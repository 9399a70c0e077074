"""A file a vendor, and one for each of its tools.

`read()` gives a Machine with only what that vendor knows: its GPUs in the order of their runtime, versions, notes and
faults.
`parse(text)` gives the same from a tool's output, and None for text of another kind.
"""
