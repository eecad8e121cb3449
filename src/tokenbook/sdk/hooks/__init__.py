"""One module for each library that is hooked. Each is imported only after its library is."""
