"""One reader per file format. Each gives rows that can be read again by their position."""
