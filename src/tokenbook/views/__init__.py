"""Figures as people read them, shared by the commands and by Python."""
