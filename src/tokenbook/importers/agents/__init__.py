"""Reads the local logs of coding agents. Start with `log.py`; each agent has its own module.

The logs contain prompts, so only their usage fields are decoded.
"""
