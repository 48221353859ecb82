"""How containers and their leaves are pickled."""
