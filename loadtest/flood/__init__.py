"""One tenant needs a steady speed while another floods the same engine with long prompts."""
