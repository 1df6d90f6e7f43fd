"""slotbook top: `watch` asks the server, `panes` makes rows of its answers, and `screen` fits them in."""
