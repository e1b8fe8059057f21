"""What `scripts/compat` does."""
