"""Commands that take an older program's flags, and make a pipeline of them."""
