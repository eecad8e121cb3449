"""The settings in `tokenbook.toml`, and the home folder that holds them.

Start with `settings`, whose tables are defined in `sections` and `prices`. `loading` reads and
validates the file, and notices when it changes.
"""
