"""Reads the requests and responses of LLM APIs. Nothing here does I/O.

Start with `spec`, which defines what must be known about an API, and `formats/`, which has a spec
for each. `routes` finds the spec for a URL and `recognition` for a response that has none.
`response` then reads the response's usage as its bytes arrive.
"""
