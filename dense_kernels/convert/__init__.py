"""Turns the DenseNets of other libraries into fused ones, and back."""
