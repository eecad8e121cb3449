"""Turns results into text for the terminal, and into CSV and xlsx for spreadsheets.

Each module renders one kind of result. Start with `tables.py`, which they all use for layout.
"""
