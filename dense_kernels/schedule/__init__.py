"""The algorithm, once for every backend."""
