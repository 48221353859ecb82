"""A tensordict over one block of memory: its layout, its packing and its pickle."""
