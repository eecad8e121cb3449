"""What to put in a program so that its calls reach the ledger."""

DEFAULT_PORT = 4100
DEFAULT_PROXY_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
TRACK = "import tokenbook; tokenbook.track()"


def proxy_settings(proxy_url: str) -> dict[str, str]:
    """By SDK."""
    return {
        "OpenAI": f"OPENAI_BASE_URL={proxy_url}/openai/v1",
        "Anthropic": f"ANTHROPIC_BASE_URL={proxy_url}/anthropic",
        "Gemini": f"GOOGLE_GEMINI_BASE_URL={proxy_url}/gemini",
        "Upstage": f'base_url="{proxy_url}/upstage/v1"',
    }
