"""The door for traffic recorded elsewhere."""
