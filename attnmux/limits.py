"""The largest inputs that attnmux takes. They keep every index that reaches a kernel within 32 bits."""

MAX_ROWS = 2**20  # in one step
MAX_STEP_TOKENS = 2**24
MAX_POSITION = 2**30  # also the most tokens in one request, and in one pool
MAX_MASK_ELEMENTS = 2**31 - 1  # of one step's custom masks together
MAX_STEP_PAGES = 2**31 - 1  # page-table entries that one kernel launch reads
