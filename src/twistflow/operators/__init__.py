"""Forward operators: the paper's three, and what the library does with any known one."""
