"""Virtual keys: the keys that tokenbook issues, and what each one may do.

Start with `key`. `store` keeps and authenticates keys, and `authorizer` checks a request's rights.
"""
