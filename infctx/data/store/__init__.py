"""The prepared dataset on disk or on S3: its files, its manifest and its fingerprint."""
