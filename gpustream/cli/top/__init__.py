"""Implements `gpustream top`.

`feeds` fetches overviews, `scene` keeps them, `drawing` turns a scene into lines of text, and
`terminal` shows those and handles the keys.
"""
