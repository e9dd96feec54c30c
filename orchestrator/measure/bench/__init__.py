"""The speed grid, and the rules for comparing two of them."""
