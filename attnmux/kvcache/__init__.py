"""The KV cache: which request holds which pages, how they were computed, and the tensors behind them.

Users see `manager.py`, and the rest of attnmux sees `core.py`. Both work on the ledger, which holds only integers
and token ids. Only `storage.py` and `buffers.py` touch tensors.
"""
