"""Bills read from the files that consoles export and people keep."""
