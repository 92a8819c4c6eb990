"""What `threshold` and `health` are made of: rules, their judges, and the life of an alert."""
