"""Adapters to other libraries. Each imports its library, so `import attnmux` loads none of them."""
