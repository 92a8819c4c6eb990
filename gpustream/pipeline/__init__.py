"""From a pipeline file to a running agent."""
