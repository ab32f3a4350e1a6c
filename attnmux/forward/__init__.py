"""The path that all backends share, from the arguments of `forward` to the kernels."""
