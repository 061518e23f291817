"""Other people's formats, one module each. Each translates to or from lehr's types, and none trains."""
