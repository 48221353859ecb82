# What a type checker sees in each submodule. At run time, ``_exports.py`` says what is where.

from torch.nn import Buffer as Buffer

from tensordict import *
from tensordict_core.compat import *
from tensordict_core.nn import *
from tensordict_core.utils import *
from tensordict_typed.nn import *
