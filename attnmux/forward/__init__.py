"""The path that every backend shares, from a call to `forward` to its kernels. docs/architecture.md maps the files."""
