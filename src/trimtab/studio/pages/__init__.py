"""The studio's pages, one per file."""
