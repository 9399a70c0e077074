"""One reader per file format. Each is a `Table`, whose rows are scanned once and can then be fetched by position."""
