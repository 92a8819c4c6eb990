"""Each kind of condition that a rule can have is evaluated by one class here."""
