"""Serves the server's port: records from agents, JSON for commands, and pages for people.

| Module | Job |
|---|---|
| `site` | Joins the routes, and puts each behind its check |
| `access` | Decides who may ask what |
| `requests` | Reads a request's query and body, within limits |
| `api` | Takes records, and answers commands |
| `pages`, `detail_pages`, `forms` | Gather what each page shows, and act on its forms |
| `node_map`, `causes`, `charts` | Work out the overview's map, its list of alerts, and the charts |
| `rendering`, `templates/`, `static/` | Turn that into HTML, which escapes all text by itself |

A page is complete without JavaScript. `static/page.js` keeps it current, by fetching the same URL
again whenever `/v1/changes` says so, and patching the differences in.
"""
