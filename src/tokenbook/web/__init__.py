"""The dashboard and its JSON API.

api.py parses a request and calls a use case in `services.dashboard`. pages.py renders the same
result as HTML. server/ runs the app, and adds sign-in, browser guards and metrics.
"""
