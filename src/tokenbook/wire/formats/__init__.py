"""One module for each API, or group of related APIs, with its usage reader and its `ApiSpec`.

`registry` lists the specs. `ollama` is the shortest module to read first.
`plain_turns` has the shapes of the turns that every API can leave out of a search.
"""
