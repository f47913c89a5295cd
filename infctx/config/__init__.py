"""The keys of a config, as frozen dataclasses with a docstring under each field, and reading config files."""
