"""The source of the Triton kernels. Every kernel computes in float32, and rounds once when it stores.

The tests run them in Triton's interpreter, where a `for` loop needs constant bounds. Other loops are `while` loops.
"""
