"""The stages that operations are made of. Each has a model of named steps, and bugs that bend those steps."""
