"""Back ends: from the tile dialect to code that runs."""
