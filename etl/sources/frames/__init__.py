"""DataFrames, Arrow tables and Hugging Face datasets."""
