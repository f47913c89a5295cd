"""Datapacks: several datasets, each prepared with its own settings and mixed into one."""
