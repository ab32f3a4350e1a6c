"""Tensor operations around attention. Each is written in torch; the hot ones have a Triton twin in `kernels`."""
