"""Presentation only: one module for each command."""
