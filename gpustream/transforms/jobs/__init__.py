"""The `jobs` transform works out what each job has used, and whose job a fault has hit."""
