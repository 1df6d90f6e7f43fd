"""What every other folder of the gateway may use: HTTP bodies, replicas' streams, and errors in both directions."""
