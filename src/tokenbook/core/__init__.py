"""Frozen records, money, periods, settings and errors. Imports nothing else of ours."""
