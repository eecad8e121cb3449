"""The `tokenbook` command. Each command parses its options, calls `services` and prints the result.

Start with app.py, which lists the commands. Every module here is imported on every run, so a
command imports whatever is slow to load inside its own function.
"""
