"""Keeps the minutes around each fault, and makes a report of them.

| Module | Job |
|---|---|
| `flight_recorder` | Holds the last five minutes, and decides when to save them |
| `gpu_facts` | Reads each GPU's versions and lifetime counters, which no pipeline need watch |
| `folder` | Writes, reads and trims the saved recordings |
| `evidence` | Gathers all that is known about one GPU or one alert |
| `report`, `returns` | Make the HTML file, and say what a vendor's return process asks for |
"""
