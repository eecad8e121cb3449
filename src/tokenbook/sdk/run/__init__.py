"""`tokenbook run`: runs one command behind a private proxy. Start with `job.py`."""
