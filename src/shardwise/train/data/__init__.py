"""From a user's data to token ids: `sources` -> `readers` -> `examples` -> `cache`.

A chat goes through `messages`, which gives it one form, and `replies`, which finds what the assistant wrote.
"""
