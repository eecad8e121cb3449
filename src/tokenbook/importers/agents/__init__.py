"""The local logs of coding agents. They hold prompts, so only their usage fields are decoded."""
