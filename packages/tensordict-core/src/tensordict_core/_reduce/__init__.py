"""How a reduction runs over a tree, and the factories of the methods that start one."""
