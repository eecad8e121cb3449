"""The use cases behind the dashboard: one function and one result type for each page.

The HTTP API returns these results as JSON, and the pages render the same results as HTML. They
differ from the commands' results in that each figure has a link to the calls behind it. Docstrings
and `describe` annotations here become the OpenAPI document. Start with figures.py.
"""
