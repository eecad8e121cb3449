"""The records that every other package shares, with their merge, money and time. There is no I/O.

Start with `call`, which defines a call, and `merge`, which turns its records into one row.
"""
