"""What a person sees: metrics, progress lines, tables, plots and the HTML report."""
