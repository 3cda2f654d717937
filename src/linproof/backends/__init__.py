"""The devices that compute, and the communicators that connect them."""
