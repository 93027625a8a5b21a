"""The studies that swaps have in a form of their own: one file each, with its claims."""
