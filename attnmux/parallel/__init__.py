"""Context parallelism: which rank holds which token, and how the ranks exchange results."""
