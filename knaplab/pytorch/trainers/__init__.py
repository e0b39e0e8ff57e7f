"""`checkpoint` for a Hugging Face or TRL trainer. Importing this loads neither library."""
