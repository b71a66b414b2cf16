"""A fitted model as a plain module, and as a file for other runtimes."""
