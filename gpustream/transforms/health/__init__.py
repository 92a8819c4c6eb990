"""The `health` transform applies the default alert rules that every GPU node should have."""
