"""Each kind of source advances the transforms' time in its own way, and has a module here."""
