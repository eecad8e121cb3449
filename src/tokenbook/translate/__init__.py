"""OpenAI Chat to and from Gemini and Anthropic, with no I/O."""
