"""What is kept on disk: files, tables and checkpoints. Importing it loads no heavy library."""
