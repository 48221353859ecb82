"""What every format shares: errors, limits, dtypes, values, checksums and safe writes."""
