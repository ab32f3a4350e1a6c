"""The cost model by which FLASHINFER and TRITON cut a step into launches. A wrong estimate only ever costs time."""
