"""How a step is cut into segments and who runs them. Pure functions of host-side lengths."""
