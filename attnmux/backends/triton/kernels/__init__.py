"""TRITON's device code. Upper-case parameters are constants, for which Triton compiles a variant."""
