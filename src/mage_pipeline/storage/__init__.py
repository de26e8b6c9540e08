"""What is kept on disk: files, tables, rollouts and checkpoints. Importing it loads no heavy library."""
