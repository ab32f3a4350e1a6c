"""The Triton twins of the operations. Importing any of these modules imports Triton."""
