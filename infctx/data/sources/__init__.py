"""Finding, unpacking and decoding the files of a source, and one reader for each kind."""
