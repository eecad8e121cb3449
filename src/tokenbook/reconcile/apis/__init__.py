"""Clients of the reports that providers give of their own bills."""
