"""Speed, memory and hardware checks. Run them from the checkout: `python -m benchmarks.throughput`."""
