"""A round robin of checkpoints, scripts and chat models, kept in a ledger from night to night."""
