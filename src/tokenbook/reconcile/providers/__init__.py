"""What is known about each provider's bills: its billing API, export layouts and item names.

Start with `ProviderBilling` in `base.py`. To add a provider, write a module that defines one and
add it to the table in `registry.py`, the only place where the shared code looks providers up.
"""
