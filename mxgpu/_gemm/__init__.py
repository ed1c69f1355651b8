"""Matrix products. `api` checks the arguments, `table` chooses a configuration, and `portable` or `hopper` runs it."""
