"""One module of hooks for each library. A module is imported only after its library is.

Each has a `hook` function that wraps the library's methods. `httpx_calls.py` is the main one.
"""
