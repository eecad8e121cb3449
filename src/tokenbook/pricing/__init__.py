"""Turns usage into charges, using the user's prices and the providers' list prices.

Start with `PriceBook` in `book.py`. `lookup.py` finds a model's rate cards, `tariff.py` applies the
tier and region to them, and `catalog.py` loads the list prices.
"""
