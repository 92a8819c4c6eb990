"""The `kubernetes` sink."""
