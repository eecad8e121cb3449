"""One chat endpoint for every provider, as the proxy and the in-process client both serve it."""
