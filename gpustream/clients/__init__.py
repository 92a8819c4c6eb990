"""What the components that connect to a server have in common."""
