"""The door for the calls that this process makes itself."""
