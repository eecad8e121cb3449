"""One module for each page. A page shows what its twin under /api answers."""
