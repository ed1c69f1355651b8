"""The process in which subjects run. `client` and `messages` are the engine's side; only the rest import torch."""
