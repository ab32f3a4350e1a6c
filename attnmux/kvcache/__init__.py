"""The KV cache: which request holds which pages, how they were computed, and the tensors behind them.

Users see `manager.py`, and the rest of attnmux sees `core.py`. Both work on the ledger, which holds only integers
and token ids. Only `storage.py` and `buffers.py` touch tensors.

- Who holds what: `ledger.py` has a record for each request, and `group.py` joins a `pool.py` of pages to `tables.py`.
- What changes it: a step's `transaction.py`, `beams.py`, `speculation.py` and `swap.py`.
- The prefix cache: `publishing.py` decides which tokens have a `provenance.py`, `trail.py` keeps their ids, and
  `prefix.py` offers and finds the pages. `proofs.py` covers graph replays, which the host cannot see.
"""
