"""One module per GPU vendor.

A `read_*` function returns a `Machine` with only what that vendor knows: its GPUs in their runtime's order, versions,
notes and faults. A `parse_*` function returns the same from a tool's output, or None for text of another kind.
"""
