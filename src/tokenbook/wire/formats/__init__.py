"""One reader for each wire format."""
