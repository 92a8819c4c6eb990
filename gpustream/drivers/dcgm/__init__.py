"""Reads GPUs and NvSwitches from a running nv-hostengine, through DCGM 3's or 4's bindings.

The host engine does the polling, and stores timestamped values. `driver` keeps it watching the
fields that are wanted (`watches`), fetches what is new, and joins those values into samples
(`samples`) and events (`events`). `field_map` translates DCGM's field ids, `topology` lists its
entities, and `bindings` holds the connection.
"""
