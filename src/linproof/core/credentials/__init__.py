"""Finding passwords, tokens and keys in text, and masking them."""
