"""Local and remote files, their stamps and their digests."""
