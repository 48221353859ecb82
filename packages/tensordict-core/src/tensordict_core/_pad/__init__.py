"""Padding: of batch dimensions, of nested tensors, and of samples of unequal lengths."""
