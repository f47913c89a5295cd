"""Find, decompress and decode the files of a source, and read them as rows. `open.open_source` is the entry point."""
