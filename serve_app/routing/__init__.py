"""Takes a request to a replica, on this node or another."""
