"""Watches: who wants which fields of which GPUs how often, and what they have been given."""
