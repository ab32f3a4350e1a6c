"""One step: the caller's batch, its rows and page tables, its device buffers and plans, and CUDA graphs of it.

`metadata.py` is the public face, and `core.py` holds its state. A batch becomes a loaded `Step` through
`transaction.py` (`step()`) or `explicit.py` (`prepare()`). The package reaches the cache only through `manager.core`.
`shape.py` says how a graph's steps are padded, and `graphs.py` and `capture.py` capture a model on such metadata.
"""
