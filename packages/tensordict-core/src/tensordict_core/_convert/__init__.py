"""Conversions between tensordicts and the containers of Python, NumPy and torch."""
