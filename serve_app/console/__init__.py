"""The web console, which is static pages that call only the public API.

`routes.py` serves the files in `static/`. They are plain ES modules with no build step, library or outside host. Start
reading at `static/main.js`.
"""
