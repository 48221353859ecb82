"""``python -m tensordict_consolidate.cli``."""

import sys

from tensordict_consolidate.cli import main

sys.exit(main())
