"""What tokenbook knows about each provider: hosts, keys, quirks, price rules and billing days.

Start with `profile`, which defines and explains every field. `registry` lists the profiles, and
the other modules, apart from `bills`, hold them. Shared code asks a profile and never tests a name.
"""
