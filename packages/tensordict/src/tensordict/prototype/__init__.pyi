from tensordict._names import *
