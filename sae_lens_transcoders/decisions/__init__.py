"""Why a model gives a token: contrast pairs, the vector between them, and its features."""
