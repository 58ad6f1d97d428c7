"""xFormers' own types and flags, and the adapter for ops that are written against them."""
