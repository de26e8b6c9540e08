"""Other libraries' games, behind our `Environment`."""
