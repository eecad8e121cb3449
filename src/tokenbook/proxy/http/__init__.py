"""An HTTP/1.1 server and client made of asyncio callbacks, with llhttp as the parser.

This is only the transport: it imports nothing from the rest of tokenbook. Every message is framed
again on its way out, so the two sides of the proxy cannot disagree about where one ends. Start
with `server.py`, which hands each request to its subclass as an `Exchange`.
"""
