"""Tensordicts as bytes: one block of memory, files, stores and messages."""
