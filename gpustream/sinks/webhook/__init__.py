"""The `webhook` sink posts records as JSON, or as Slack, Teams or Discord messages."""
