"""What Star and sparse attention cost a real model in loss and retrieval: `python -m benchmarks.quality`."""
