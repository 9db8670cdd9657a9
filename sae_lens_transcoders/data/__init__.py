"""From files and data sets to contexts of token ids."""
