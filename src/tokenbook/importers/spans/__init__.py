"""The door for OpenTelemetry GenAI spans."""
