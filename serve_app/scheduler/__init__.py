"""Who may generate now, as pure decisions: slots, queues and balances."""
