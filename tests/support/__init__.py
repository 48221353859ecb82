"""What several test files share. pytest puts ``tests/`` on the path: import ``support.<name>``."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
