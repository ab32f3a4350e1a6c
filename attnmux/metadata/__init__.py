"""One step: configuration types, rows and page tables, device buffers, and the plan cache."""
