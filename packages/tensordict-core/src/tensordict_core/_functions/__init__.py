"""The module-level functions that build, pad, merge and compare tensordicts."""
