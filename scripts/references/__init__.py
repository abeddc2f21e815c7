"""One module for each source of reference pages. Its `pages` gives their text by file name."""
