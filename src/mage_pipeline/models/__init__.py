"""Language models: loading, adapters, tokens, and passes over prefix trees."""
