"""A seeded trace of a server's load through 32 layers of attention alone: `python -m benchmarks.serving`."""
