"""Decides whether a call may be fused, and as which stages."""
