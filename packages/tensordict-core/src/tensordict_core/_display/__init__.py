"""Text and HTML pictures of a tree, made without reading its tensors."""
