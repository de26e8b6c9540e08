"""What a person sees: progress lines, tables, plots and the HTML report."""
