"""What gateways ask of each other: slots on a replica that another holds, a key's limits, and background runs."""
