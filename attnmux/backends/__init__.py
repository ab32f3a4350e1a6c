"""The shared forward path, the router, the executor, and the backends that run their segments."""
