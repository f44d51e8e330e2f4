"""One node of the autograd graph for each stage."""
