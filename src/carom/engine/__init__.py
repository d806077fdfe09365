"""The only code that calls a model. It answers queries on a tuned copy, which it checks against the user's module."""
