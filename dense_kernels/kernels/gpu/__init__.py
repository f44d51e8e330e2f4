"""The Triton backend. Importing this package alone does not import Triton."""
