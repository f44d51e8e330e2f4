"""A pass's kernel calls, written down once and run again."""
