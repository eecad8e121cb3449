"""One module for each API, or group of related APIs, with its usage reader and its `ApiSpec`.

`registry` lists the specs. `ollama` is the shortest module to read first.
"""
