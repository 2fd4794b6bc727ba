"""What a MODEL names: its files, tokenizer and costs, and loading, running and saving it."""
