"""Language models: loading, adapters, checkpoints and prefix-tree passes."""
