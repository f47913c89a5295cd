"""The benchmark scripts. As a regular package, no installed one of the same name can hide it."""
