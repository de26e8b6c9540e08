"""What a person sees: metrics, progress lines, the results table and the plot."""
