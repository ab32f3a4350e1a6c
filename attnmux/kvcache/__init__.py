"""The KV cache: which request holds which pages, how they were computed, and the tensors behind them.

Users see `manager.py`, with its bases `reading.py` and `reuse.py`, and the rest of attnmux sees `core.py`. Both work on
the ledger, which holds only integers and ids. `storage.py` has the tensors, and `buffers.py` checks an engine's own.

- Who holds what: `ledger.py` has a record for each request, `group.py` joins a `pool.py` of pages to `tables.py`, and
  `states.py` has the slots of recurrent state.
- What changes it: a step's `transaction.py` and `state_step.py`, `beams.py`, `speculation.py`, `swap.py` and
  `windows.py`.
- The prefix cache: `publishing.py` decides which tokens have a `provenance.py`. `trail.py` keeps their ids, which come
  from `prompt.py` and `naming.py`. `prefix.py` offers the pages, `lookup.py` finds them, and `together.py` lets
  requests wait for them. `proofs.py` covers graph replays, which the host cannot see. `host_tier.py` keeps evicted
  pages in `host_memory.py`.
- Leaving a cache: `export.py` and `load.py`, with `transfer.py`, move a `request_state.py`. That is tensors and a
  `description.py`, which includes `saved_rules.py`.
"""
