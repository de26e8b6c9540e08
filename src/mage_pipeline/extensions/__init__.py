"""The optional features. Each wraps a player, is a part with state, or works on checkpoints."""
